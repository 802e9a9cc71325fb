"""A request that is refused, or whose client has left, costs little. A large one holds up no small one."""

import asyncio
import gc
import io
import json
import threading

import aiohttp
import pytest

from hotseat_engine.front.inputs import render_limit
from hotseat_engine.front.requests import intake
from hotseat_engine.front.tokenizer import Tokenizer
from tests.engine.front.http.scripted import doors, prepared_model
from tests.models import write_tiny_model

CONTEXT = 2**17
HI = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    with prepared_model(
        write_tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=CONTEXT)
    ) as model:
        # Real vocabularies have a token this long, so a text's length alone says little.
        model.tokenizer.longest_token = 256
        yield model


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each text that is tokenized. One that begins with "wait" does so until `released`."""

    class Lengths(list):
        released = threading.Event()

    def encode(self, text, *, special):
        lengths.append(len(text))
        if text.startswith("wait"):
            assert lengths.released.wait(60)
        return real(self, text, special=special)

    lengths, real = Lengths(), Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", encode)
    yield lengths
    lengths.released.set()


@pytest.fixture
async def post(prepared, tmp_path):
    async with doors(prepared, tmp_path) as both, aiohttp.ClientSession() as client:

        async def post(path="/v1/completions", **body):
            data = io.BytesIO(json.dumps(body).encode())
            async with client.post(f"http://127.0.0.1:{both.gateway}{path}", data=data) as answer:
                return answer.status, await answer.json()

        yield post


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


async def test_a_list_of_prompts_is_refused_at_its_longest(post, tokenized):
    status, answer = await post(prompt=["a" * 100] * 999 + ["a" * 2000], max_tokens=CONTEXT - 1000)
    assert (status, answer["error"]["code"], tokenized) == (400, "context_length_exceeded", [2000])


@pytest.mark.parametrize("wrong", [{"n": 2}, {"logit_bias": {"999": 1}}, {"stop_token_ids": [999]}])
async def test_a_wrong_setting_is_refused_before_any_prompt_is_tokenized(post, tokenized, wrong):
    status, answer = await post(prompt=["a"] * 1000, **wrong)
    assert (status, [answer["error"]["param"]], tokenized) == (400, list(wrong), [])


async def test_an_overlong_text_is_tokenized_for_little_more_than_the_context(post, tokenized):
    text = "a " * 2**21
    for path, body in [
        ("/v1/completions", {"prompt": text}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": text}]}),
        ("/tokenize", {"prompt": text}),
    ]:
        tokenized.clear()
        status, answer = await post(path, **body)
        assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")
        assert sum(tokenized) < 2 * CONTEXT


async def test_the_prompts_of_a_list_keep_their_order(post):
    prompts = ["b", "a long one", "cc"]
    _, answer = await post(prompt=prompts, echo=True, max_tokens=0)
    assert [choice["text"] for choice in answer["choices"]] == prompts


async def test_the_prompts_of_a_client_that_has_left_are_not_tokenized(post, tokenized, caplog):
    caplog.set_level("INFO", "hotseat_engine")
    asking = asyncio.create_task(post(prompt=["wait"] * 1000))
    await until(lambda: tokenized)
    asking.cancel()
    await until(lambda: "'/v1/completions' answered" in caplog.text)
    tokenized.released.set()
    assert ((await post(prompt="hi"))[0], tokenized) == (200, [4, 2])


async def test_a_small_request_passes_any_number_of_larger_ones(post, tokenized):
    larger = [asyncio.create_task(post(prompt="wait" * 10_000, max_tokens=CONTEXT)) for _ in range(40)]
    await until(lambda: len(tokenized) >= 4)
    assert (await post(prompt="hi"))[0] == 200
    tokenized.released.set()
    assert {status for status, _ in await asyncio.gather(*larger)} == {400}


async def test_a_large_body_is_not_parsed_until_the_one_before_it_is_done(post, tokenized, monkeypatch):
    parsed, real = [], intake.json_object
    monkeypatch.setattr(intake, "json_object", lambda body: parsed.append(len(body)) or real(body))
    large = [asyncio.create_task(post(prompt=["wait", "a"], user="u" * 2**20)) for _ in range(3)]
    await until(lambda: tokenized)
    assert (await post(prompt="hi"))[0] == 200
    assert [size > 2**20 for size in parsed] == [True, False]
    tokenized.released.set()
    assert {status for status, _ in await asyncio.gather(*large)} == {200}
    await until(gc.isenabled)


async def test_a_large_body_is_parsed_off_the_event_loop(post, monkeypatch):
    threads, real = [], intake.json_object
    monkeypatch.setattr(
        intake, "json_object", lambda body: threads.append(threading.current_thread()) or real(body)
    )
    assert (await post("/v1/chat/completions", messages=HI * 2000))[0] == 200
    assert [thread is threading.main_thread() for thread in threads] == [False]


@pytest.mark.parametrize("choice", ["auto", "required"])
async def test_three_hundred_tools_are_served(post, choice):
    def tool(index):
        properties = {
            f"field_{index}_{at}": {"type": "string", "description": "What it is."} for at in range(3)
        }
        return {
            "function": {"name": f"tool_{index}", "strict": True, "parameters": {"properties": properties}}
        }

    status, answer = await post(
        "/v1/chat/completions", messages=HI, tools=list(map(tool, range(300))), tool_choice=choice
    )
    assert status == 200, answer


async def test_a_chat_of_too_many_messages_is_refused_before_it_is_rendered(post):
    status, answer = await post(
        "/v1/chat/completions", messages=[*HI, {"role": "assistant", "content": "a"}] * 16_000
    )
    assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")
    assert "32000 messages" in answer["error"]["message"]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/tokenize"])
async def test_a_render_stops_when_its_client_leaves(post, prepared, monkeypatch, path):
    slow = "{% for a in range(9999) %}{% for b in range(9999) if messages[0].no %}{% endfor %}{% endfor %}"
    monkeypatch.setattr(prepared.tokenizer._pretrained, "chat_template", {"default": slow})
    monkeypatch.setattr(render_limit, "MOST_SECONDS", 600)
    steps, real = [], Tokenizer.render

    def render(*args):
        steps.append("began")
        try:
            return real(*args)
        finally:
            steps.append("ended")

    monkeypatch.setattr(Tokenizer, "render", render)
    asking = asyncio.create_task(post(path, messages=HI))
    await until(lambda: steps)
    asking.cancel()
    await asyncio.wait_for(until(lambda: "ended" in steps), 60)


async def test_the_collector_stays_on_while_a_large_body_waits_for_the_model():
    async def downloading():
        collecting.append(gc.isenabled())

    collecting = []
    async with intake.Intake(downloading).slot(2**21):
        assert collecting == [True]
    await until(gc.isenabled)
