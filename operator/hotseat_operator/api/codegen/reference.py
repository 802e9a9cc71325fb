"""Writes docs/reference/fields.md from the CRDs and the chart's values. `make generate` runs it."""

import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

PAGE = "docs/reference/fields.md"


def page(root: Path) -> str:
    lines = [
        "# Fields and chart values",
        "",
        "`make generate` writes this page from the resources' types and `values.yaml`.",
    ]
    for file in sorted((root / "crds").iterdir()):
        crd = yaml.safe_load(file.read_text())["spec"]
        schema = crd["versions"][0]["schema"]["openAPIV3Schema"]
        lines += ["", f"## {crd['names']['kind']}", "", schema["description"], ""]
        lines += _table(["Field", "Type", "Default", "Means"], _fields(schema, ""))
    values = (root / "charts/hotseat/values.yaml").read_text()
    lines += ["", "## Chart values", ""]
    lines += _table(["Value", "Default", "Means"], _values(yaml.compose(values), values.splitlines(), ""))
    return "\n".join(lines) + "\n"


def _table(heads: list[str], rows: Iterator[list[str]]) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in [heads, ["---"] * len(heads), *rows]]


def _fields(schema: dict[str, Any], prefix: str) -> Iterator[list[str]]:
    for name, field in schema.get("properties", {}).items():
        inner, is_copy = field.get("items", field), (prefix, name) == ("status.workingRevision.", "sizing")
        if prefix and (field.get("description") or "properties" not in inner):
            kind = ", ".join(field.get("enum", [])) or field.get("type", "size")
            default = f"`{json.dumps(field['default'])}`" if field.get("default", {}) != {} else ""
            required = "required" if name in schema.get("required", []) and prefix.startswith("spec") else ""
            yield [
                f"`{prefix}{name}`",
                kind,
                required or default,
                " ".join(field.get("description", "").split()),
            ]
        if name != "conditions" and not is_copy and (prefix or name in ("spec", "status")):
            yield from _fields(inner, f"{prefix}{name}{'[]' if 'items' in field else ''}.")


def _values(node: Any, lines: list[str], prefix: str) -> Iterator[list[str]]:
    """A value's description is the comment right above it."""
    for key, value in node.value:
        above = (line.strip() for line in reversed(lines[: key.start_mark.line]))
        comment = [
            line.removeprefix("# ") for line in itertools.takewhile(lambda line: line[:1] == "#", above)
        ]
        name, means = f"{prefix}{key.value}", " ".join(reversed(comment))
        if isinstance(value, yaml.MappingNode) and not value.flow_style and key.value != "resources":
            yield from [[f"`{name}.*`", "", means]] if means else []
            yield from _values(value, lines, f"{name}.")
        else:
            yield [f"`{name}`", f"`{json.dumps(yaml.safe_load(yaml.serialize(value)))}`", means]


if __name__ == "__main__":
    Path(sys.argv[1], PAGE).write_text(page(Path(sys.argv[1])))
