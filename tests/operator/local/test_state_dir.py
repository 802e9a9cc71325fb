import pytest

from hotseat_operator.local.errors import CannotStart
from hotseat_operator.local.state_dir import run_folder


def test_a_run_sweeps_up_after_a_killed_one_and_spares_a_live_one(tmp_path):
    (tmp_path / "hotseat-run-killed" / "replica").mkdir(parents=True)
    with run_folder(tmp_path, []) as first, run_folder(tmp_path, []) as second:
        assert set(tmp_path.glob("hotseat-run-*")) == {first, second}
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("format", "1\n")]


def test_two_runs_cannot_share_a_gpu(tmp_path):
    with run_folder(tmp_path, ["GPU-1"]), pytest.raises(CannotStart, match="is using GPU-1"):
        run_folder(tmp_path, ["GPU-2", "GPU-1"]).__enter__()
    with run_folder(tmp_path, ["GPU-2", "GPU-1"]) as folder:
        assert folder.is_dir()


def test_a_newer_format_is_left_alone(tmp_path):
    (tmp_path / "format").write_text("2\n")
    with pytest.raises(CannotStart, match="has format 2"):
        run_folder(tmp_path, []).__enter__()


def test_a_folder_opens_whose_format_file_a_full_disk_left_empty(tmp_path):
    (tmp_path / "format").touch()
    with run_folder(tmp_path, []):
        assert (tmp_path / "format").read_text() == "1\n"
