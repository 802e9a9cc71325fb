"""What an idle model costs: the CPU time of each process under `hotseat up`, with one model and with two."""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from benchmarks import servers


def cpu_seconds(process):
    """From the scheduler's own account of each thread, since `cpu_times` counts in ticks of 10 ms."""
    threads = Path(f"/proc/{process.pid}/task").iterdir()
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def shares(names, seconds):
    """The share of a core that the processes of each name take, after every model has answered once."""
    specs = {name: {} for name in names}
    with tempfile.TemporaryDirectory() as folder, servers.hotseat_with(Path(folder), specs) as up:
        for name in names:
            up.api.chat.completions.create(
                model=name, messages=[{"role": "user", "content": "Hi"}], max_tokens=2
            )
        time.sleep(10)
        processes = [psutil.Process(up.process.pid), *up.descendants()]
        before = list(map(cpu_seconds, processes))
        time.sleep(seconds)
        taken = Counter()
        for process, earlier in zip(processes, before, strict=True):
            taken[process.name()] += (cpu_seconds(process) - earlier) / seconds
    return taken


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    seconds = parser.parse_args().seconds
    one, two = (shares(names, seconds) for names in (servers.NAMES[:1], servers.NAMES))
    for name in one:
        print(f"{name:<16} {one[name]:.3%} of a core with one model, {two[name]:.3%} with two")
    print(f"A model adds {two.total() - one.total():.3%}")


if __name__ == "__main__":
    main()
