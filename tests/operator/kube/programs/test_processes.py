from hotseat_operator.kube.programs.processes import without_processes


def test_a_pod_has_ended_only_when_no_process_is_in_its_cgroup(tmp_path):
    for pid, cgroup in enumerate(
        ["0::/../kubepods-burstable-podaa_11.slice/x.scope", "4:memory:/kubepods/podbb-22/x"]
    ):
        (tmp_path / str(pid)).mkdir()
        (tmp_path / str(pid) / "cgroup").write_text(cgroup)
    assert without_processes(["aa-11", "bb-22", "cc-33"], tmp_path) == ["cc-33"]
