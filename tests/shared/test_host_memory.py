import pytest

from hotseat_shared.linux.host_memory import available_memory

MiB = 2**20
V1_STAT = f"rss 1\ntotal_cache {500 * MiB}\ntotal_rss {100 * MiB}\ntotal_shmem 0\n"
V2_STAT = f"anon {100 * MiB}\nfile {500 * MiB}\nshmem {24 * MiB}\n"


@pytest.mark.parametrize(
    ("cgroup", "files", "left"),
    [
        ("0::/", {}, 8192),
        ("0::/", {"memory.max": "max\n", "memory.stat": V2_STAT}, 8192),
        ("0::/", {"memory.max": f"{1024 * MiB}\n", "memory.stat": V2_STAT}, 900),
        ("0::/pod/engine", {"pod/memory.max": f"{100 * MiB}\n", "pod/memory.stat": V2_STAT}, 0),
        # In a container under cgroup v1 the path is the host's, and the mount is the group itself.
        (
            "5:cpu:/\n4:memory:/kubepods/a",
            {"memory/memory.limit_in_bytes": f"{1024 * MiB}\n", "memory/memory.stat": V1_STAT},
            924,
        ),
    ],
)
def test_a_cgroups_limit_bounds_what_is_available_and_its_page_cache_does_not(cgroup, files, left, tmp_path):
    known = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    known |= {"proc/self/cgroup": cgroup, "proc/meminfo": "MemFree: 1 kB\nMemAvailable: 8388608 kB\n"}
    for name, text in known.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_memory(tmp_path) == left * MiB
