"""Gateways with a store, before a real engine."""

import contextlib
import json
import math
import time

import openai
import pytest

from hotseat_operator.gateway.stored import archive
from hotseat_operator.store.database import Database
from hotseat_operator.store.retention import sweep
from hotseat_shared.http import limits
from tests.operator.gateway.fleet import running
from tests.operator.gateway.stored.clients import KEYS, client
from tests.operator.resources import manifest
from tests.processes import engine_alone

SHORT = {"model": "m", "temperature": 0, "max_output_tokens": 16}


@pytest.fixture(scope="module")
def engine(tmp_path_factory, tiny_model):
    with engine_alone(tmp_path_factory.mktemp("engine"), tiny_model, "--device=cpu") as engine:
        yield engine


@contextlib.asynccontextmanager
async def gateway_to(engine, database):
    async with running(lambda: KEYS, database=database) as fleet:
        replica = {"pod": "m-0", "gpus": [], "state": "Awake", "url": engine.url}
        fleet.put("ModelDeployment", manifest("m") | {"status": {"replicas": [replica]}})
        yield fleet


def said(text):
    return {"role": "user", "content": text}


async def streamed(api, **fields):
    return [event async for event in await api.responses.create(stream=True, **SHORT, **fields)][-1].response


async def test_a_conversation_goes_on_at_another_gateway_as_if_its_client_had_sent_it_all(engine, postgres):
    url = postgres.new_database().encode
    async with (
        gateway_to(engine, Database.postgresql(url)) as one,
        gateway_to(engine, Database.postgresql(url)) as other,
    ):
        first = await streamed(client(one), input="a\0", instructions="It does not carry over.")
        api = client(other, "ann-new")
        second = await api.responses.create(input=[said("b")], previous_response_id=first.id, **SHORT)
        assert (second.previous_response_id, second.store) == (first.id, True)
        await api.responses.delete(first.id)
        third = await streamed(client(one), input="c", previous_response_id=second.id)

        history = [said("a\0"), *first.output, said("b"), *second.output, said("c")]
        whole = await api.responses.create(input=history, store=False, **SHORT)
        assert (whole.output_text, whole.usage.input_tokens) == (third.output_text, third.usage.input_tokens)
        assert await api.responses.retrieve(third.id) == third
        items = [item async for item in api.responses.input_items.list(third.id, order="asc", limit=2)]
        assert [item.role for item in items] == ["user", "assistant", "user", "assistant", "user"]
        assert items[-1].content[0].text == "c"
        for unstored in (first, whole):
            with pytest.raises(openai.NotFoundError):
                await api.responses.retrieve(unstored.id)


async def test_a_response_is_its_owners_alone_and_expires(engine, database):
    async with gateway_to(engine, database) as fleet:
        ann, bob = client(fleet), client(fleet, "bob")
        first = await ann.responses.create(input="a", **SHORT)
        referring = [said("a"), {"type": "item_reference", "id": first.output[0].id}, said("b")]
        by_item = await ann.responses.create(input=referring, **SHORT)
        by_id = await ann.responses.create(input="b", previous_response_id=first.id, **SHORT)
        assert by_item.usage.input_tokens == by_id.usage.input_tokens

        async def is_unknown_to(api):
            for call in (
                api.responses.retrieve(first.id),
                api.responses.delete(first.id),
                api.responses.create(input=referring, **SHORT),
            ):
                with pytest.raises(openai.NotFoundError):
                    await call
            for previous in (first.id, "\0"):
                with pytest.raises(openai.BadRequestError, match=r"previous response .* does not exist"):
                    await api.responses.create(input="b", previous_response_id=previous, **SHORT)

        await is_unknown_to(bob)
        await sweep(database, time.time() + 30 * 86400)
        await is_unknown_to(ann)


async def test_responses_wait_for_a_database_that_is_down_within_a_bound(engine, tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "_RETRY_SECONDS", 0.05)
    monkeypatch.setattr(archive, "MAX_UNWRITTEN_BYTES", 1)
    path = tmp_path / "missing" / "store"
    async with gateway_to(engine, Database.sqlite(path)) as fleet:
        api = client(fleet)
        first = await api.responses.create(input="a", **SHORT)
        second = await api.responses.create(input="b", previous_response_id=first.id, **SHORT)
        assert (first.store, second.store) == (True, False)
        by_item = await api.responses.create(
            input=[said("a"), {"id": first.output[0].id}, said("b")], **SHORT
        )
        assert by_item.usage.input_tokens == second.usage.input_tokens
        path.parent.mkdir()
        while not (await api.responses.create(input="a", **SHORT)).store:
            pass
    async with gateway_to(engine, Database.sqlite(path)) as fleet:
        assert await client(fleet).responses.retrieve(first.id) == first


async def test_an_earlier_conversation_counts_among_the_open_bodies(engine, tmp_path, monkeypatch):
    async with gateway_to(engine, Database.sqlite(tmp_path / "store")) as fleet:
        api = client(fleet)
        first = await api.responses.create(input=[said("a") | {"note": "x" * 4000}], **SHORT)
        monkeypatch.setattr(limits, "MAX_OPEN_BYTES", 2000)
        with pytest.raises(openai.RateLimitError, match="open requests already hold"):
            await api.responses.create(input="b", previous_response_id=first.id, **SHORT)


async def test_a_conversation_goes_on_with_the_infinity_that_pythons_json_writes(engine, tmp_path):
    async with gateway_to(engine, Database.sqlite(tmp_path / "store")) as fleet:
        api = client(fleet, "bob")
        first = await api.responses.create(input="a", **SHORT)
        body = SHORT | {"input": [said("b") | {"note": math.nan}], "previous_response_id": first.id}
        status, text, _ = await fleet.call("/v1/responses", "bob", body | {"budget": math.inf})
        assert status == 200, text
        assert (await api.responses.retrieve(json.loads(text)["id"])).previous_response_id == first.id
        status, text, _ = await fleet.call("/v1/responses", "bob", body | {"temperature": math.inf})
        assert (status, json.loads(text)["error"]["param"]) == (400, "temperature")


@pytest.mark.parametrize("fields", [{"input": 5}, {"input": [5]}, {"input": "a", "previous_response_id": 5}])
async def test_the_engine_names_what_is_wrong_with_a_body(engine, tmp_path, fields):
    async with gateway_to(engine, Database.sqlite(tmp_path / "store")) as fleet:
        status, text, _ = await fleet.call("/v1/responses", "bob", {"model": "m"} | fields)
        assert (status, list(fields)[-1] in text) == (400, True)
