"""Lists the names that programs rely on, one a line. Run it at a release, to record that release's list:

python -m tests.released.surface > tests/released/COMMIT/surface.txt

Then delete those of its `word` lines that are not Hotseat's own reasons, states, variables or metrics.
"""

import argparse
import ast
import contextlib
import http.client
import json
import re
import tempfile
from pathlib import Path
from unittest import mock

import typer.main
import yaml
from prometheus_client.parser import text_string_to_metric_families

import hotseat_engine.cli
from hotseat_operator.cli.main import app
from tests.asking import ask
from tests.models import write_tiny_model
from tests.operator.local.machines import write
from tests.operator.resources import manifest
from tests.processes import engine_alone, serving

ROOT = Path(hotseat_engine.cli.__file__).parents[2]
# The gateway has no list of its routes, so each of these is tried.
GATEWAY_ROUTES = """GET /, GET /activity, GET /health, GET /metrics, GET /status, GET /v1/models,
GET /v1/models/m, POST /v1/chat/completions, POST /v1/completions, POST /tokenize, POST /detokenize,
PATCH /gpus/cpu-0"""


def surface(folder):
    """Reasons are among its `word` lines, which are the source's strings in their shape."""
    model = write_tiny_model(folder / "model")
    return {
        *resource_fields(),
        *chart_values(),
        *command_flags(typer.main.get_command(app), "hotseat"),
        *engine_flags(),
        *source_words(),
        *served_by_an_engine(folder / "engine", model),
        *served_by_up(folder / "up", model),
    }


def schema_lines(path, schema, definitions=None):
    if reference := schema.get("$ref"):
        schema = definitions[reference.rpartition("/")[2]]
    yield path
    yield from (f"{path} = {value}" for value in schema.get("enum", []))
    for name, inner in schema.get("properties", {}).items():
        yield from schema_lines(f"{path}.{name}", inner, definitions)
    if isinstance(schema.get("items"), dict):
        yield from schema_lines(f"{path}[]", schema["items"], definitions)
    for option in schema.get("anyOf", []) + schema.get("oneOf", []):
        yield from schema_lines(path, option, definitions)


def resource_fields():
    for file in (ROOT / "crds").iterdir():
        crd = yaml.safe_load(file.read_text())["spec"]
        kind = crd["names"]["kind"]
        yield from (f"name {kind} {name}" for name in crd["names"].get("shortNames", []))
        for version in crd["versions"]:
            yield from schema_lines(f"field {version['name']} {kind}", version["schema"]["openAPIV3Schema"])


def chart_values():
    schema = json.loads((ROOT / "charts/hotseat/values.schema.json").read_text())
    return schema_lines("value ", schema, schema.get("definitions") or schema.get("$defs"))


def command_flags(command, name):
    yield f"command {name}"
    for parameter in command.params:
        yield from (
            f"flag {name} {flag}" for flag in parameter.opts + parameter.secondary_opts if flag[0] == "-"
        )
    for word, inner in getattr(command, "commands", {}).items():
        yield from command_flags(inner, f"{name} {word}")


def engine_flags():
    stop = mock.patch.object(
        argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit
    )
    with stop as parse, contextlib.suppress(SystemExit):
        hotseat_engine.cli.main()
    (commands,) = parse.call_args.args[0]._subparsers._group_actions
    for word, parser in commands.choices.items():
        yield from (f"flag hotseat-engine {word} {flag}" for flag in parser._option_string_actions)


def source_words():
    """Reasons and states, variables, and the metrics that only a cluster's programs serve."""
    shape = re.compile(r"[A-Z][A-Za-z]*[a-z][A-Za-z]*|HOTSEAT_[A-Z_]+|hotseat_(operator|agent)_[a-z_]+")
    files = (*ROOT.glob("engine/**/*.py"), *ROOT.glob("operator/**/*.py"))
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    annotations = [getattr(node, part, None) for node in nodes for part in ("annotation", "returns")]
    types = {inner for annotation in filter(None, annotations) for inner in ast.walk(annotation)}
    strings = {node.value for node in nodes if isinstance(node, ast.Constant) and node not in types}
    return {f"word {text}" for text in strings if isinstance(text, str) and shape.fullmatch(text)}


def metric_lines(server, name):
    for family in text_string_to_metric_families(server.http("/metrics")[1]):
        if family.name.startswith(("hotseat", "vllm")) and not family.name.endswith("_created"):
            yield f"metric {name} {family.name} {family.type}"
            yield from (f"label {name} {family.name} {key}" for each in family.samples for key in each.labels)


def served_by_an_engine(folder, model):
    folder.mkdir()
    with engine_alone(folder, model, "--device=cpu:64Mi", "--enable-sleep-mode") as engine:
        ask(engine.api, 0, stream=False)
        yield from metric_lines(engine, "engine")
        described = json.loads(engine.http("/openapi.json")[1])
    for path, methods in described["paths"].items():
        for method, route in methods.items():
            body = route.get("requestBody", {}).get("content", {}).get("application/json", {})
            name = f"route engine {method.upper()} {path}"
            yield from schema_lines(
                f"{name} body", body.get("schema", {}), described["components"]["schemas"]
            )
            yield from (f"{name} ?{parameter['name']}" for parameter in route.get("parameters", []))


def served_by_up(folder, model):
    folder.mkdir()
    models = write(folder, manifest("m", model=str(model)))
    with serving(folder, "hotseat", "up", "-f", models, "--device=cpu:64Mi") as up:
        up.wait_until(lambda: up.http("/health")[0] == 200)
        ask(up.api, 0)
        # A client that hangs up at a stream's last event may be counted as having left, and not be timed.
        ask(up.api, 0, stream=False)
        up.wait_until(lambda: up.metric("hotseat_gateway_request_seconds_count"))
        yield from metric_lines(up, "up")
        for route in GATEWAY_ROUTES.split(","):
            method, path = route.split()
            with contextlib.closing(http.client.HTTPConnection(up.url.removeprefix("http://"))) as connection:
                connection.request(method, path, b"{")
                status = connection.getresponse().status
            if status not in (404, 405):
                yield f"route gateway {method} {path}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(None):
        lines = surface(Path(scratch))
    print("\n".join(sorted(lines)))
