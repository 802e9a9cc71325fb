"""Reads ModelDeployments from the files that people write, and says exactly what is wrong with them."""

import contextlib
import difflib
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from hotseat_operator.api.fields import API_VERSION, GROUP
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.api.pod_template import template_fault

_SUFFIXES = (".yaml", ".yml", ".json")


@dataclass
class Manifests:
    models: list[ModelDeployment] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    # A note is about something that kubectl accepts too, but that the author may not have meant.
    notes: list[str] = field(default_factory=list)


class _Loader(yaml.SafeLoader):
    """Reads as kubectl does: dates are text, 2.0 is a whole number, and of a repeated key the last counts."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self.notes: list[str] = []

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    self.notes.append(
                        f"line {key.start_mark.line + 1}: {key.value} is set again, and this one counts"
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> float:
        number = self.construct_yaml_float(node)
        return int(number) if number.is_integer() else number


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)


def read_manifests(paths: list[Path]) -> Manifests:
    """Reads every path, which may be a file, a folder of files, or `-` for standard input."""
    found = Manifests()
    for path in _files(paths):
        try:
            content = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
            documents, notes = _documents(content)
        except OSError as error:
            found.errors.append(f"{path}: {error.strerror}")
        except (yaml.YAMLError, ValueError) as error:
            found.errors.append(f"{path}: {_yaml_fault(error)}")
        else:
            found.notes += [f"{path}: {note}" for note in notes]
            for document in _objects(documents):
                _add_document(document, str(path), found)
    if not found.models and not found.errors:
        found.errors.append(f"{', '.join(map(str, paths))}: no ModelDeployment found")
    return found


def _files(paths: list[Path]) -> Iterator[Path]:
    for path in paths:
        yield from (
            sorted(file for file in path.iterdir() if file.suffix in _SUFFIXES) if path.is_dir() else [path]
        )


def _documents(content: bytes) -> tuple[list[Any], list[str]]:
    loader, documents = _Loader(content), []
    try:
        while loader.check_data():  # type: ignore[no-untyped-call]
            documents.append(loader.get_data())
        return documents, loader.notes
    except yaml.scanner.ScannerError:
        # JSON may be indented with tabs, which YAML refuses.
        with contextlib.suppress(ValueError):
            return [json.loads(content)], []
        raise


def _yaml_fault(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        tab = "; indent with spaces, not tabs" if "\\t" in str(error.problem) else ""
        return f"line {error.problem_mark.line + 1}: not valid YAML: {error.problem}{tab}"
    return f"not valid YAML in UTF-8 or UTF-16: {' '.join(str(error).split())}"


def _objects(documents: list[Any]) -> Iterator[Any]:
    for document in documents:
        if isinstance(document, dict) and str(document.get("kind")).endswith("List") and "items" in document:
            yield from _objects(document["items"] if isinstance(document["items"], list) else [])
        elif document is not None:
            yield document


def _add_document(document: Any, origin: str, found: Manifests) -> None:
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
    if fault["type"] == "model_type":
        cause = "must be a mapping"
    # The value is left out of the message if it may hold an API key, as an engine's arguments can.
    hidden = isinstance(fault["input"], dict) or "args" in fault["loc"]
    given = "" if hidden else f" (it is {fault['input']!r:.80})"
    return f"{where} {cause}{given}".lstrip()


def _suggestion(where: str) -> str:
    """Suggests the field that was probably meant: one with a similar name, at this depth or another."""
    schema = ModelDeployment.model_json_schema()

    def paths(node: dict[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
        reference = node.get("anyOf", [node])[0].get("$ref")
        definition = schema["$defs"][reference.rpartition("/")[2]] if reference else node
        for name, child in definition.get("properties", {}).items():
            if name != "status":
                yield from paths(child, f"{prefix}{name}.")
                yield name.lower(), prefix + name

    known = dict(paths(schema, ""))
    close = difflib.get_close_matches(where.rpartition(".")[2].lower(), known, n=1, cutoff=0.7)
    return f"; did you mean {known[close[0]]}?" if close else ""
