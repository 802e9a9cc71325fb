import os

import pytest

from hotseat_engine.front.model_files import overwritten


@pytest.fixture
def start(tmp_path):
    """A front's start, on the model that is in `tmp_path / "model"` just then."""
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text("{}")
    with (folder / "large.safetensors").open("wb") as large:
        large.truncate(2**30)
    return lambda: overwritten(tmp_path, folder, [file.name for file in folder.iterdir()])


def test_a_small_file_that_is_written_again_as_it_was_is_no_change(start, tmp_path):
    assert start() is None
    (tmp_path / "model/config.json").write_text("{}")
    assert start() is None


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("config.json", lambda file: file.write_text("[]")),
        ("config.json", lambda file: file.unlink()),
        ("chat_template.jinja", lambda file: file.touch()),
        ("large.safetensors", lambda file: os.utime(file, (1, 1))),
    ],
)
def test_every_later_front_names_the_file_that_has_changed(start, tmp_path, name, change):
    start()
    change(tmp_path / "model" / name)
    assert start() == start()
    assert (start().reason, f"({name})" in start().message) == ("ModelChanged", True)


def test_a_damaged_record_is_made_again(start, tmp_path):
    (tmp_path / "model.json").touch()
    assert start() is None
    (tmp_path / "model/config.json").write_text("[]")
    assert start()


def test_a_buckets_later_copy_is_compared_with_its_first(tmp_path):
    for listing in "ab":
        (folder := tmp_path / "snapshots" / listing).mkdir(parents=True)
        (folder / "config.json").write_text(listing)
        problem = overwritten(tmp_path, folder, ["config.json"])
    assert problem.reason == "ModelChanged"
