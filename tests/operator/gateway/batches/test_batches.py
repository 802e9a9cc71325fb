"""The Batch API, through OpenAI's client."""

import asyncio
import itertools
import time
from types import SimpleNamespace

import openai
import pytest
import sqlalchemy as sa

from hotseat_operator.gateway.accounts.key_lines import Key
from hotseat_operator.gateway.batches import open_lines, runner, schedule
from hotseat_operator.store import batches, retention, tables
from hotseat_operator.store.database import Database
from hotseat_shared.backoff import Backoff
from tests.batching import ended, jsonl, results, submit, when
from tests.operator.gateway.batches.served import Replicas, gateway_in_thread
from tests.operator.gateway.fleet import running
from tests.processes import Server, wait_for

KEYS = ["one name=team", "narrow name=team namespaces=team", "two name=other"]
both_databases = pytest.mark.parametrize("dialect", ["sqlite", "postgresql"])


@pytest.fixture
def dialect():
    return "sqlite"


@pytest.fixture
def world(dialect, request, tmp_path):
    if dialect == "sqlite":
        database = Database.sqlite(tmp_path / "store.sqlite")
    else:
        database = Database.postgresql(request.getfixturevalue("postgres").new_database().encode)
    replicas, keys = Replicas(), [Key.parse(line.encode()) for line in KEYS]
    with gateway_in_thread(replicas, database, lambda: keys) as (fleet, on_loop):
        api = Server(None, fleet.url, None).api.with_options(api_key="one")
        yield SimpleNamespace(
            api=api, replicas=replicas, keys=keys, fleet=fleet, on_loop=on_loop, database=database
        )


def prompts(count, model="a", **more):
    return [{"model": model, "prompt": f"{model}{index}", **more} for index in range(count)]


def rows(world, table):
    count = sa.select(sa.func.count()).select_from(table)
    return asyncio.run(world.database.run(lambda connection: connection.scalar(count)))


@both_databases
def test_a_batch_gives_each_line_its_result_and_sums_the_usage(world):
    api, odd = world.api, "\0\u2028'\"\n🙂"
    bodies = [*prompts(3), {"model": "a", "prompt": "bad", "errors": [400]}, {"model": "b", "prompt": odd}]
    content = jsonl(bodies).replace(b'"custom_id": "4"', b'"custom_id": "\\u0000 \'4"')
    expiry = {"anchor": "created_at", "seconds": 7200}
    made = submit(api, content, window="1d 12h", metadata={"job": odd}, output_expires_after=expiry)
    assert (made.status, made.expires_at - made.created_at) == ("validating", 36 * 3600)

    batch = ended(api, made)
    openai.types.Batch.model_validate(batch.to_dict())
    assert (batch.status, batch.errors, batch.metadata) == ("completed", None, {"job": odd})
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert (batch.usage.input_tokens, batch.usage.total_tokens) == (12, 20)
    assert batch.usage.input_tokens_details.cached_tokens == 4
    output, (failed,) = results(api, batch)
    texts = [(line["custom_id"], line["response"]["body"]["text"]) for line in output]
    assert texts == [("0", "a0"), ("1", "a1"), ("2", "a2"), ("\0 '4", odd)]
    assert (failed["custom_id"], failed["response"]["status_code"], failed["error"]) == ("3", 400, None)
    assert failed["response"]["body"]["error"]["param"] == "prompt"
    file = api.files.retrieve(batch.output_file_id)
    assert (file.purpose, file.expires_at - file.created_at) == ("batch_output", 7200)
    wait_for(lambda: rows(world, tables.batch_lines) == 0)


def test_lines_for_two_models_swap_once_and_are_deferred(world):
    bodies = list(itertools.chain(*zip(prompts(70), prompts(70, "b"), strict=True)))
    assert ended(world.api, submit(world.api, bodies, window="10h")).request_counts.completed == 140
    assert [model for model, *_ in world.replicas.seen] == ["b"] * 70 + ["a"] * 70
    assert all(3000 < seconds <= 3600 for *_, seconds in world.replicas.seen)


@pytest.mark.parametrize(
    ("endpoint", "body"),
    [("/v1/completions", {"prompt": "x" * 2**15}), ("/v1/embeddings", {"input": ["x"] * 4})],
)
def test_fewer_lines_are_open_if_they_or_their_results_are_large(world, monkeypatch, endpoint, body):
    monkeypatch.setattr(runner, "_OPEN_BYTES", 3 * 2**15)
    batch = submit(world.api, [body | {"model": "a", "seconds": 0.1}] * 9, endpoint)
    assert (ended(world.api, batch).request_counts.completed, world.replicas.most_held) == (9, 3)


def test_a_file_with_bad_lines_fails_before_any_line_runs(world):
    content = jsonl([*prompts(1), {"model": "nope"}, {}]) + b"\n{oops}\n"
    batch = ended(world.api, submit(world.api, content))
    assert (batch.status, batch.output_file_id, world.replicas.seen) == ("failed", None, [])
    assert [(error.line, error.code) for error in batch.errors.data] == [
        (2, "model_not_found"),
        (3, "missing_required_parameter"),
        (5, "invalid_json_line"),
    ]


def test_a_bad_request_for_a_batch_names_its_field(world):
    file = world.api.files.create(file=jsonl(prompts(1)), purpose="batch")
    good = {"input_file_id": file.id, "endpoint": "/v1/completions", "completion_window": "24h"}
    windows = [("completion_window", each) for each in ("", "0s", "24", 24, "-1h", "366d", "soon", "1h\0")]
    others = [("endpoint", "/v1/moderations"), ("input_file_id", "file-0"), ("metadata", {"a": 1})]
    for name, value in [*windows, *others, ("output_expires_after", {"seconds": 1}), ("endpoint", None)]:
        with pytest.raises((openai.BadRequestError, openai.NotFoundError)) as caught:
            world.api.batches.create(**good | {name: value})
        assert caught.value.param == name
    assert world.api.batches.list().data == []


def test_a_cancelled_batch_keeps_its_results_and_ends_its_open_lines(world):
    api = world.api
    batch = submit(api, prompts(5) + prompts(70, hold=True))
    when(api, batch, lambda now: now.request_counts.completed == 5)
    assert api.batches.cancel(batch.id).status == "cancelling"
    batch = ended(api, batch)
    output, errors = results(api, batch)
    assert (batch.status, len(output)) == ("cancelled", 5)
    assert {(line["response"], line["error"]["code"]) for line in errors} == {(None, "batch_cancelled")}
    wait_for(lambda: world.replicas.held == 0)
    assert api.batches.cancel(batch.id).status == "cancelled"
    with pytest.raises(openai.ConflictError, match="completed"):
        api.batches.cancel(ended(api, submit(api, prompts(1))).id)


def test_a_batch_that_is_too_slow_says_so_early(world, monkeypatch):
    monkeypatch.setattr(schedule, "_FORECAST_SECONDS", 0.2)
    made = submit(world.api, prompts(2000, "b", hold=True), window="60s")
    warned = when(world.api, made, lambda now: now.errors, pause=0.2)
    assert (warned.status, warned.errors.data[0].code) == ("in_progress", "deadline_at_risk")
    assert warned.estimated_completion_at >= warned.expires_at > time.time() + 30


def test_at_its_deadline_a_batch_expires_and_its_lines_fail(world):
    batch = ended(world.api, submit(world.api, prompts(70, "b", hold=True), window="500ms"))
    _, errors = results(world.api, batch)
    assert (batch.status, batch.errors, batch.output_file_id) == ("expired", None, None)
    assert [line["error"]["code"] for line in errors] == ["batch_expired"] * 70


def test_a_line_is_tried_again_after_an_error_that_may_pass(world, monkeypatch):
    monkeypatch.setattr(open_lines, "_RETRY", Backoff(0.01, 0.01))
    plans = [[429, 503, 429, 503, 500], [500] * 3, [400]]
    bodies = [{"model": "a", "prompt": str(plan), "errors": plan} for plan in plans]
    (passed,), failed = results(world.api, ended(world.api, submit(world.api, bodies)))
    assert [line["response"]["status_code"] for line in (passed, *failed)] == [200, 500, 400]
    assert len(world.replicas.seen) == 6 + 3 + 1


def test_a_line_that_kills_workers_is_not_tried_again(world):
    _, (failed,) = results(
        world.api, ended(world.api, submit(world.api, prompts(1, errors=[500], lasting=1)))
    )
    assert (failed["response"]["status_code"], len(world.replicas.seen)) == (500, 1)


def test_a_line_that_names_no_model_keeps_to_the_one_that_there_was(world):
    narrow = world.api.with_options(api_key="narrow")
    world.on_loop(world.fleet.delete, "team/a")
    batch = submit(narrow, [{"prompt": "x", "errors": [429]}])
    wait_for(lambda: world.replicas.seen)
    world.on_loop(world.fleet.apply, "team/a")
    (line,), _ = results(narrow, ended(narrow, batch))
    assert line["response"]["body"]["model"] == "b"


def test_lines_wait_a_while_for_a_model_that_is_gone(world, monkeypatch):
    monkeypatch.setattr(open_lines, "_RETRY", Backoff(0.05, 0.05))
    batch = submit(world.api, prompts(1, "b", hold=True) + prompts(2))
    wait_for(lambda: world.replicas.held)
    world.on_loop(world.fleet.delete, "team/a")
    world.replicas.go.set()
    waiting = when(world.api, batch, lambda now: now.errors and now.request_counts.completed)
    assert (waiting.errors.data[0].code, waiting.request_counts.failed) == ("model_unavailable", 0)
    monkeypatch.setattr(open_lines, "ABSENT_SECONDS", 0)
    _, errors = results(world.api, ended(world.api, batch))
    assert [line["response"]["body"]["error"]["code"] for line in errors] == ["model_not_found"] * 2


def test_a_revoked_keys_batch_stops_and_a_new_key_of_that_name_gets_it(world):
    batch = submit(world.api, prompts(70, hold=True))
    wait_for(lambda: world.replicas.held == 64)
    del world.keys[:2]
    wait_for(lambda: world.replicas.held == 0)
    world.replicas.go.set()
    other = world.api.with_options(api_key="two")
    assert ended(other, submit(other, prompts(1, "c"))).status == "completed"
    assert len(world.replicas.seen) == 64 + 1
    world.keys.append(Key.parse(b"new name=team"))
    assert ended(world.api.with_options(api_key="new"), batch).request_counts.completed == 70


def test_a_batch_reaches_only_what_its_key_does(world):
    narrow = world.api.with_options(api_key="narrow")
    assert ended(narrow, submit(narrow, prompts(1, "c"))).errors.data[0].code == "model_not_found"


def test_a_line_is_refused_once_its_owner_no_longer_reaches_its_model(world, monkeypatch):
    monkeypatch.setattr(open_lines, "ABSENT_SECONDS", 0)
    batch = submit(world.api, prompts(1, "b", hold=True) + prompts(1, "c"))
    wait_for(lambda: world.replicas.held)
    del world.keys[0]
    world.replicas.go.set()
    narrow = world.api.with_options(api_key="narrow")
    _, (refused,) = results(narrow, ended(narrow, batch))
    assert (refused["response"]["status_code"], len(world.replicas.seen)) == (404, 1)


@both_databases
def test_batches_are_listed_for_their_owner_alone_until_they_are_removed(world):
    api, other = world.api, world.api.with_options(api_key="two")
    made = [ended(api, submit(api, prompts(1))) for _ in range(3)]
    assert [each.id for each in api.batches.list(limit=2)] == [each.id for each in reversed(made)]
    assert list(other.batches.list()) == []
    for call in (other.batches.retrieve, other.batches.cancel):
        with pytest.raises(openai.NotFoundError):
            call(made[0].id)
    with pytest.raises(openai.NotFoundError):
        other.files.content(made[0].output_file_id)
    with pytest.raises(openai.NotFoundError):
        other.batches.create(
            input_file_id=made[0].input_file_id, endpoint="/v1/completions", completion_window="1h"
        )

    for age, left in ((batches.KEPT_SECONDS - 60, 3), (batches.KEPT_SECONDS + 60, 0)):
        asyncio.run(retention.sweep(world.database, time.time() + age))
        assert (len(list(api.batches.list())), rows(world, tables.batch_models)) == (left, left)


def test_a_gateway_that_ends_hands_its_lines_to_the_next_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr("hotseat_operator.store.batch_lines.CLAIM_SECONDS", 3600)
    replicas, path = Replicas(), tmp_path / "store.sqlite"
    with gateway_in_thread(replicas, Database.sqlite(path)) as (fleet, _):
        batch = submit(Server(None, fleet.url, None).api, prompts(70, hold=True))
        wait_for(lambda: replicas.held)
    replicas.go.set()
    with gateway_in_thread(replicas, Database.sqlite(path)) as (fleet, _):
        assert ended(Server(None, fleet.url, None).api, batch).request_counts.completed == 70


async def test_without_a_store_the_routes_say_how_to_get_one():
    async with running() as fleet:
        for body in (None, {}):
            status, text, _ = await fleet.call("/v1/batches", body=body)
            assert (status, "store.databaseSecret" in text) == (501, True)
