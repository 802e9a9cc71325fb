"""Reads ModelDeployments from the files that people write, and says exactly what is wrong with them."""

import contextlib
import difflib
import functools
import json
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from hotseat_engine.contract import MOST_ADAPTERS
from hotseat_operator.api.documents import Unreadable, read_documents
from hotseat_operator.api.fields import API_VERSION, GROUP
from hotseat_operator.api.model_deployment import Adapter, ModelDeployment, Spec
from hotseat_operator.api.pod_template import template_fault

SUFFIXES = (".yaml", ".yml", ".json")
# A function that returns the faults of a spec's `args`, and notes on them.
Judge = Callable[[Spec], tuple[list[str], list[str]]]


@dataclass
class Manifests:
    models: list[ModelDeployment] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    # A note is about something that kubectl accepts too, but that the author may not have meant.
    notes: list[str] = field(default_factory=list)


def read_manifests(paths: list[Path], judge_args: Judge | None = None, *, local: bool = False) -> Manifests:
    """Reads every path, which may be a file, a folder of files, or `-` for standard input.

    With `local`, the models are for this machine, so a source may be a path from the manifest's folder.
    """
    found = Manifests()
    for path in _files(paths):
        try:
            with contextlib.nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as file:
                documents, notes = read_documents(file)
        except OSError as error:
            found.errors.append(f"{path}: {error.strerror}")
        except Unreadable as error:
            found.errors.append(f"{path}: {error}")
        else:
            found.notes += [f"{path}: {note}" for note in notes]
            # A pipe has no folder of its own.
            folder = path.parent if path.is_file() else Path()
            for document in _objects(documents):
                _add_document(
                    _anchored(document, folder) if local else document, str(path), found, judge_args
                )
    return _not_empty(found, ", ".join(map(str, paths)))


def parse_manifests(data: bytes, origin: str) -> Manifests:
    """Reads JSON, which a program has written."""
    found = Manifests()
    try:
        documents = list(_objects([json.loads(data)]))
    except (ValueError, RecursionError):
        return Manifests(errors=[f"{origin}: it is not JSON"])
    for document in documents:
        _add_document(document, origin, found, None)
    return _not_empty(found, origin)


def absolute_path(path: str, folder: Path) -> str:
    """Links are kept, since the name of one may be all that tells what the model is."""
    whole = folder.absolute() / os.path.expanduser(path)  # noqa: PTH111
    return str(whole.resolve() if ".." in whole.parts else whole)


def _not_empty(found: Manifests, origin: str) -> Manifests:
    if not found.models and not found.errors:
        found.errors.append(f"{origin}: no ModelDeployment found")
    return found


def _anchored(document: Any, folder: Path) -> Any:
    """Makes absolute paths of the sources that begin with `./`, `../` or `~/`."""

    def anchored(owner: Any) -> Any:
        source = owner.get("model") if isinstance(owner, dict) else None
        if isinstance(source, str) and source.partition("/")[0] in (".", "..", "~") and "\0" not in source:
            return owner | {"model": absolute_path(source, folder)}
        return owner

    if not isinstance(document, dict) or not isinstance(spec := document.get("spec"), dict):
        return document
    if isinstance(spec.get("adapters"), list):
        spec = spec | {"adapters": list(map(anchored, spec["adapters"]))}
    return document | {"spec": anchored(spec)}


def _files(paths: list[Path]) -> Iterator[Path]:
    for path in paths:
        yield from (
            sorted(file for file in path.iterdir() if file.suffix in SUFFIXES) if path.is_dir() else [path]
        )


def _objects(documents: list[Any]) -> Iterator[Any]:
    for document in documents:
        if isinstance(document, dict) and str(document.get("kind")).endswith("List") and "items" in document:
            yield from _objects(document["items"] if isinstance(document["items"], list) else [])
        elif document is not None:
            yield document


def _add_document(document: Any, origin: str, found: Manifests, judge_args: Judge | None) -> None:
    if not isinstance(document, dict) or not document.get("kind"):
        found.errors.append(
            f"{origin}: a document has no kind; expected kind: ModelDeployment of {API_VERSION}"
        )
        return
    kind, metadata = str(document["kind"]), document.get("metadata")
    title = f"{origin}: {kind} {metadata.get('name', '') if isinstance(metadata, dict) else ''}".rstrip()
    ours = kind.lower() == "modeldeployment" or str(document.get("apiVersion")).startswith(GROUP)
    if kind == "SharedGPU" or not ours:
        found.notes.append(f"{title}: skipped, as it is not a ModelDeployment")
        return
    try:
        model = ModelDeployment.model_validate(document | {"status": None})
    except ValidationError as error:
        found.errors += [f"{title}: {_explain(fault)}" for fault in error.errors()]
        return
    if judge_args and model.spec.args:
        faults, notes = judge_args(model.spec)
        found.errors += [f"{title}: spec.args: {fault}" for fault in faults]
        found.notes += [f"{title}: spec.args: {note}" for note in notes]
    for name in sorted({*model.spec.adapters_in_args} & {model.metadata.name, *model.served_names}):
        found.errors.append(f"{title}: spec.args: --lora-modules uses the model's own name {name}")
    if shape := template_fault(model.spec.pod_template):
        found.errors.append(f"{title}: {shape}")
    elif any(other.key == model.key for other in found.models):
        found.errors.append(f"{title}: {model.key} is defined twice")
    else:
        found.models.append(model)


def _explain(fault: ErrorDetails) -> str:
    where = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"]).lstrip(".")
    if fault["type"] == "missing":
        return f"{where} is required"
    if fault["type"] == "extra_forbidden":
        return f"unknown field {where}{_suggestion(where)}"
    cause = fault["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if fault["type"] == "too_long" and where == "spec.adapters":
        cause = f"may list at most {MOST_ADAPTERS}; give the others a ModelDeployment of their own"
    if where == "spec.quantization":
        cause += ", or be left out: a checkpoint that is quantized already needs no field"
    if fault["type"] == "model_type":
        cause = "must be a mapping"
    # The value is left out of the message if it may hold an API key, as an engine's arguments can.
    hidden = isinstance(fault["input"], dict) or "args" in fault["loc"] or where == "spec.adapters"
    given = "" if hidden else f" (it is {fault['input']!r:.80})"
    return f"{where} {cause}{given}".lstrip()


def _suggestion(where: str) -> str:
    """Suggests the field that was probably meant: one with a similar name, at this depth or another."""
    parent, _, name = where.rpartition(".")
    known = _fields()
    if parent.startswith("spec.adapters["):
        # vLLM calls an adapter's source its path.
        known = {each: f"{parent}.{each}" for each in Adapter.model_fields} | {"path": f"{parent}.model"}
    close = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.7)
    return f"; did you mean {known[close[0]]}?" if close else ""


@functools.cache
def _fields() -> dict[str, str]:
    """Each field's path, by its name in lower case."""
    schema = ModelDeployment.model_json_schema()

    def paths(node: dict[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
        reference = node.get("anyOf", [node])[0].get("$ref")
        definition = schema["$defs"][reference.rpartition("/")[2]] if reference else node
        for name, child in definition.get("properties", {}).items():
            if name != "status":
                yield from paths(child, f"{prefix}{name}.")
                yield name.lower(), prefix + name

    return dict(paths(schema, ""))
