"""What `hotseat up` makes of its arguments, and of paths in manifests."""

from pathlib import Path

import pytest
import typer

from hotseat_operator.cli.up.models import models_to_run
from tests.operator.commands import hotseat
from tests.operator.local.machines import write
from tests.operator.resources import manifest


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for folder in ("models/tiny", "my model"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "config.json").write_text("{}")
    (tmp_path / "manifests").mkdir()
    (tmp_path / "weights.gguf").touch()


@pytest.mark.parametrize(
    ("given", "name", "source", "served"),
    [
        ("Qwen/Qwen3-0.6B", "qwen3-0-6b", "Qwen/Qwen3-0.6B", "Qwen/Qwen3-0.6B"),
        ("hf://org/7B_chat", "model-7b-chat", "hf://org/7B_chat", "hf://org/7B_chat"),
        ("s3://bucket/llama/", "llama", "s3://bucket/llama", "s3://bucket/llama/"),
        ("models/tiny/", "tiny", "{}/models/tiny", "models/tiny/"),
        ("./my model", "my-model", "{}/my model", "my-model"),
        ("org/" + "x" * 90, "x" * 58, "org/" + "x" * 90, "org/" + "x" * 90),
    ],
)
def test_a_model_needs_no_manifest(tmp_path, given, name, source, served):
    (model,) = models_to_run([given], [])
    assert (model.metadata.name, model.spec.model) == (name, source.format(tmp_path))
    assert model.served_names == [served]


def test_models_get_names_of_their_own_and_one_that_is_repeated_runs_once(tmp_path):
    file = write(tmp_path, manifest("m"))
    models = models_to_run(["a/m", "b/m", "a/m", "a/n", "n"], [file])
    assert [each.metadata.name for each in models] == ["m", "m-2", "m-3", "n-2", "n"]


def test_arguments_may_be_manifests_as_when_a_shell_expands_a_pattern(tmp_path):
    write(tmp_path, manifest("one"))
    write(tmp_path / "manifests", manifest("two"))
    assert [each.key for each in models_to_run(["manifests", "models.yaml"], [])] == [
        "default/two",
        "default/one",
    ]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("./absent", "./absent does not exist"),
        ("weights.gguf", "weights.gguf is a file; a model is a folder"),
        ("absent.yaml", "absent.yaml: No such file"),
        ("https://host.example/org/name", "is not a model; give org/name"),
        ("", "'' is not a model"),
        ("x" * 5000, "too long"),
    ],
    ids=lambda value: value[:20],
)
def test_an_argument_that_is_no_model_is_named(capsys, given, words):
    with pytest.raises(typer.Exit):
        models_to_run([given], [])
    assert words in capsys.readouterr().err


def test_a_relative_source_starts_at_its_manifest_and_a_cluster_has_none(tmp_path):
    adapters = [{"name": "a", "model": "./a"}, {"name": "b", "model": "~/b"}, {"name": "c", "model": "org/c"}]
    write(tmp_path / "manifests", manifest(model="../models/tiny", adapters=adapters))
    (model,) = models_to_run([], [Path("manifests/models.yaml")])
    sources = [each.model.removeprefix(str(tmp_path)) for each in (model.spec, *model.spec.adapters)]
    assert sources == ["/models/tiny", "/manifests/a", "/home/b", "org/c"]
    assert "an absolute path" in hotseat("validate", "-f", "manifests").stderr
