"""An adapter is a model at the gateway."""

import asyncio
import json

import pytest
from aiohttp import web

from hotseat_engine.contract import RESUME_FIELD
from hotseat_operator.gateway import directory
from hotseat_operator.gateway.accounts.key_lines import Key
from hotseat_operator.policy.lifecycle.inputs import adapter_inputs
from hotseat_shared.http.refusal import Refusal
from hotseat_shared.http.routes import error_format
from tests.operator.gateway.fleet import running
from tests.operator.gateway.relay.test_other_api import ORIGIN, marked
from tests.operator.resources import manifest, model

KEYS = [Key.parse(b"all"), Key.parse(b"red namespaces=red")]


async def echo(request):
    """Says which replica was asked for which model."""
    return web.json_response({"owner": f"{request.match_info['name']}:{(await request.json())['model']}"})


def apply(fleet, key, *names, seen="main", unready=((),), state="Ready", reason=None, **spec):
    """There is a replica for each entry of `unready`. The status is about the revision `seen`."""
    namespace, name = key.split("/")
    adapters = [{"name": each, "model": "org/lora"} for each in names]
    (then,) = model(adapters=[{"name": "any", "model": "org/lora", "revision": seen}]).spec.adapters
    entry = {"state": state, "inputs": adapter_inputs(then), "reason": reason}
    replicas = [
        {"pod": f"{name}{index}", "gpus": ["g"], "state": "Awake", "unreadyAdapters": list(lacking)}
        | {"url": f"{fleet.replicas_url}/{namespace}/{name}{index}"}
        for index, lacking in enumerate(unready)
    ]
    status = {"replicas": replicas, "conditions": [{"type": "Ready", "status": "True", "reason": "Ready"}]}
    status["adapters"] = [
        entry | {"name": each, "message": f"adapter {each}: it uses DoRA"} for each in names
    ]
    fleet.put("ModelDeployment", manifest(name, namespace, adapters=adapters, **spec) | {"status": status})


async def listed(fleet, key="all"):
    return [(card["id"], card.get("parent")) for card in (await fleet.read("/v1/models", key))["data"]]


@pytest.fixture
async def fleet():
    async with running(lambda: KEYS, echo) as fleet:
        apply(fleet, "red/base", "sql")
        yield fleet


async def test_each_of_its_names_reaches_it_and_none_reaches_the_model(fleet):
    names = ["sql", "red/sql", "red/base/sql", "base", None]
    assert [await fleet.reaches(name, "red") for name in names] == ["base0:sql"] * 3 + ["base0:base"] * 2
    assert await listed(fleet) == [("base", None), ("sql", "base")]
    assert (await fleet.read("/v1/models/sql", "red"))["root"] == "red/base/sql"
    metrics = (await fleet.call("/metrics", "all"))[1]
    assert 'hotseat_gateway_requests_total{code="200",model="red/base/sql"} 3.0' in metrics
    apply(fleet, "red/base")
    assert [await fleet.reaches(name, "red") for name in names[:3]] == [404] * 3


@pytest.mark.parametrize(
    ("key", "adapters", "spec", "ways"),
    [
        ("blue/other", ["sql"], {}, "blue/sql, red/sql"),
        ("red/other", ["sql"], {}, "red/base/sql, red/other/sql"),
        ("red/sql", [], {}, "red/base/sql, red/sql"),
        ("red/other", [], {"servedNames": ["sql"]}, "red/base/sql, red/other"),
    ],
)
async def test_a_name_that_clashes_means_nothing_and_both_are_listed_by_longer_ones(
    fleet, key, adapters, spec, ways
):
    apply(fleet, key, *adapters, **spec)
    status, text, _ = await fleet.call("/v1/completions", "all", {"model": "sql"})
    assert (status, json.loads(text)["error"]["message"].partition("use one of: ")[2]) == (404, ways)
    assert set(ways.split(", ")) <= {name for name, _ in await listed(fleet)}
    assert len({await fleet.reaches(name, "all") for name in ways.split(", ")} - {404}) == 2


async def test_a_limited_key_knows_of_no_other_namespaces_adapters(fleet):
    apply(fleet, "blue/other", "sql", "secret", "red/base/sql")
    names = ["sql", "secret", "blue/secret", "blue/other/secret"]
    assert [await fleet.reaches(name, "red") for name in names] == ["base0:sql", 404, 404, 404]
    assert await fleet.reaches("red/base/sql", "all") == "base0:sql"
    assert await listed(fleet, "red") == [("base", None), ("sql", "base")]
    assert "secret" not in (await fleet.call("/status", "red"))[1]


async def test_a_name_that_a_namespace_gives_up_is_held_for_it(fleet, monkeypatch):
    monkeypatch.setattr(directory, "HOLD_SECONDS", 60)
    apply(fleet, "red/base")
    apply(fleet, "blue/other", "sql")
    asking = asyncio.create_task(fleet.reaches("sql", "all"))
    assert not (await asyncio.wait([asking], timeout=0.1))[0]
    apply(fleet, "red/base", "sql")
    # The name is now ambiguous, and the request has never gone to the other namespace.
    assert await asking == 404
    assert await fleet.reaches("sql", "red") == "base0:sql"


@pytest.mark.parametrize("meanwhile", [{"state": "Loading", "unready": [["sql"]]}, {"seen": "earlier"}])
async def test_a_request_is_held_until_a_replica_has_the_present_version(fleet, meanwhile):
    apply(fleet, "red/base", "sql", **meanwhile)
    asking = asyncio.create_task(fleet.reaches("sql", "red"))
    assert await fleet.reaches("base", "red") == "base0:base"
    assert not (await asyncio.wait([asking], timeout=0.1))[0]
    apply(fleet, "red/base", "sql", unready=[["sql"], []])
    assert await asking == "base1:sql"


async def test_a_held_request_times_out_with_the_adapters_name(fleet):
    apply(fleet, "red/base", "sql", state="Loading", unready=[["sql"]], sharing={"timeout": "1ms"})
    status, text, _ = await fleet.call("/v1/completions", "red", {"model": "sql"})
    assert (status, "none has loaded adapter sql" in text) == (503, True)


@pytest.mark.parametrize(("reason", "retry"), [("UnsupportedAdapter", "false"), ("DownloadFailed", None)])
async def test_a_request_for_a_failed_adapter_is_refused_with_the_cause(fleet, reason, retry):
    apply(fleet, "red/base", "sql", state="Failed", reason=reason, unready=[["sql"]])
    status, text, headers = await fleet.call("/v1/completions", "red", {"model": "sql", "stream": True})
    error = json.loads(text)["error"]
    assert (status, error["code"], headers.get("x-should-retry")) == (503, "adapter_failed", retry)
    assert error["message"] == "adapter sql of model base is not available: it uses DoRA"


async def test_a_stream_goes_on_under_the_adapters_name_past_a_replica_that_lacks_it():
    asked, unknown = [], Refusal(404, "no such model", code="model_not_found")
    answers = [
        web.Response(body=marked(b"data: a\n\n", tokens=[7], origin=ORIGIN)),
        web.Response(body=error_format("/v1/completions").body(unknown), status=404),
        web.Response(body=marked(b"data: b\n\n", last=True)),
    ]

    async def answer(request):
        body = await request.json()
        asked.append((request.match_info["name"], body["model"], bool(body[RESUME_FIELD])))
        return answers.pop(0)

    async with running(answer=answer) as fleet:
        apply(fleet, "red/base", "sql", unready=[[], ["sql"], [], []])
        _, text, _ = await fleet.call("/v1/completions", body={"model": "red/sql", "stream": True})
    assert text == "data: a\n\ndata: b\n\n"
    assert asked == [("base0", "sql", False), ("base2", "sql", True), ("base3", "sql", True)]


@pytest.mark.parametrize(
    "args",
    [
        ["--lora-modules", "one=/a", "two=org/b", "--max-loras=2"],
        ["--api-key=k=v", "--lora_modules=one=/a", "--lora-modules", '{"name": "two", "path": "/b=c"}'],
    ],
)
async def test_adapters_in_args_are_listed_too(fleet, args):
    apply(fleet, "red/base", args=args)
    assert await listed(fleet) == [("base", None), ("one", "base"), ("two", "base")]


async def test_args_that_no_engine_accepts_do_not_cost_the_model_its_name(fleet):
    apply(fleet, "red/base", args=["--lora-modules", "base=/a", "=/b"])
    assert (await listed(fleet), await fleet.reaches("base", "red")) == ([("base", None)], "base0:base")
