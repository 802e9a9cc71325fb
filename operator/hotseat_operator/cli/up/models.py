"""Turns the arguments of `hotseat up` into ModelDeployments, so that a model needs no YAML."""

import itertools
import re
from collections.abc import Container
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from hotseat_operator.api.fields import API_VERSION
from hotseat_operator.api.manifests import SUFFIXES, absolute_path
from hotseat_operator.api.model_deployment import ModelDeployment, ServedName
from hotseat_operator.api.views.changes import GIVEN_AS
from hotseat_operator.cli.console import fail
from hotseat_operator.cli.manifests import read_models

# This leaves room for a number, within the 63 characters of a Service's name.
_LONGEST_NAME = 58


def models_to_run(arguments: list[str], files: list[Path]) -> list[ModelDeployment]:
    """A shell expands `-f *.yaml` so that only the first file has the flag, so arguments may be manifests."""
    try:
        more_files = [each for each in arguments if _is_manifest(each, after_flag=bool(files))]
        sources = {each: _source(each) for each in arguments if each not in more_files}
    except OSError as error:
        fail(f"{error.filename!s:.200}: {error.strerror}")
    files = [*files, *map(Path, more_files)]
    models = read_models(files, local=True) if files else []
    for given, source in sources.items():
        taken = {name for model in models for name, _ in model.spellings}
        if given in taken:
            fail(f"a manifest has a model named {given} too; leave out one of them")
        name = _name(source, taken | (sources.keys() - {given}))
        models.append(_deployment(given, source, name))
    return models


def _is_manifest(argument: str, *, after_flag: bool) -> bool:
    path = Path(argument)
    if argument and path.is_dir():
        return not (path / "config.json").exists() and any(each.suffix in SUFFIXES for each in path.iterdir())
    if "://" in argument:
        return False
    return argument == "-" or path.suffix in SUFFIXES or (after_flag and path.exists())


def _source(given: str) -> str:
    """A folder that exists wins over a name on the hub, as it does in vLLM."""
    if not (given.startswith(("/", ".", "~")) or (given and Path(given).exists())):
        return given.rstrip("/")
    folder = Path(absolute_path(given, Path()))
    if not folder.is_dir():
        cause = "is a file" if folder.exists() else "does not exist"
        fail(f"{given} {cause}; a model is a folder with a config.json and safetensors, or a name on the hub")
    return str(folder)


def _name(source: str, taken: Container[str]) -> str:
    """The last part of the source, as Kubernetes would allow it."""
    words = re.findall(r"[a-z0-9]+", source.rpartition("/")[2].lower())
    if not words or words[0][0].isdigit():
        words.insert(0, "model")
    base = "-".join(words)[:_LONGEST_NAME].rstrip("-")
    names = itertools.chain([base], (f"{base}-{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)


def _deployment(given: str, source: str, name: str) -> ModelDeployment:
    """It answers to its name, and as in vLLM to the words that were given for it."""
    try:
        served = [TypeAdapter(ServedName).validate_python(given)]
    except ValidationError:
        served = [name]
    try:
        return ModelDeployment.model_validate(
            {
                "apiVersion": API_VERSION,
                "kind": "ModelDeployment",
                "metadata": {"name": name, "annotations": {GIVEN_AS: given}},
                "spec": {"model": source, "servedNames": served},
            }
        )
    except ValidationError:
        fail(f"{given!r:.200} is not a model; give org/name on the hub, a folder, or s3://, gs:// or az://")
