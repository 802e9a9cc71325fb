"""An agent's loop with the official client, through a real gateway and front, with a scripted worker."""

import asyncio
import contextlib

import openai
import pytest

from hotseat_engine.front.requests.request import Chat
from hotseat_engine.ipc.messages import Generate, Token
from tests.engine.front.chat.agent import CALLS, TOOLS, template
from tests.engine.front.http.scripted import doors, prepared_model

OSLO = [("weather", {"city": "Oslo", "days": 2})]
HI = [{"role": "user", "content": "hi"}]


@contextlib.asynccontextmanager
async def chats_with(folder, state_dir, source, reply):
    with prepared_model(folder, f"--chat-template={source}") as prepared:
        tokens = [*prepared.tokenizer.encode(reply, special=False), prepared.tokenizer.end_token]

        def worker(message):
            if isinstance(message, Generate):
                made = [
                    Token(message.request_id, each, "stop" if each == tokens[-1] else None, 0)
                    for each in tokens
                ]
                asyncio.get_running_loop().call_soon(both.replica.journal.record, made)

        async with doors(prepared, state_dir) as both:
            both.replica.journal.connect(worker)
            async with openai.AsyncOpenAI(
                base_url=f"http://127.0.0.1:{both.gateway}/v1", api_key="-"
            ) as client:
                yield client.chat.completions
            assert not both.replica.journal.entries


@pytest.mark.parametrize(
    ("name", "calls_as"),
    [
        ("mistral", "mistral"),
        ("gemma3", "hermes"),
        ("qwen-coder", "xml"),
        ("gemma4", "gemma"),
        ("harmony", "harmony"),
        ("glm", "glm 4.5"),
    ],
)
async def test_the_clients_own_message_can_be_sent_back(tiny_model, tmp_path, name, calls_as):
    async with chats_with(tiny_model, tmp_path, template(f"{name}-style"), CALLS[calls_as](OSLO)) as chats:
        message = (await chats.create(model="m", messages=HI, tools=TOOLS)).choices[0].message
        (call,) = message.tool_calls
        assert (call.function.name, call.function.arguments) == ("weather", '{"city": "Oslo", "days": 2}')
        result = {"role": "tool", "tool_call_id": call.id, "content": "Rain."}
        chunks = await chats.create(model="m", messages=[*HI, message, result], tools=TOOLS, stream=True)
        calls = [each async for chunk in chunks for each in chunk.choices[0].delta.tool_calls or []]
        assert "".join(each.function.arguments for each in calls) == call.function.arguments


async def test_a_call_that_cannot_be_parsed_is_an_error_whole_and_streamed(tiny_model, tmp_path):
    source = "{% for m in messages %}{{ m.content }}{% endfor %}{# <function_call> #}"
    async with chats_with(tiny_model, tmp_path, source, "Sure. <function_call> {}") as chats:
        with pytest.raises(openai.BadRequestError, match="granite-20b-fc"):
            await chats.create(model="m", messages=HI, tools=TOOLS)
        with pytest.raises(openai.APIError, match="granite-20b-fc"):
            [chunk async for chunk in await chats.create(model="m", messages=HI, tools=TOOLS, stream=True)]


def test_the_flags_variables_reach_the_template(tiny_model):
    flags = [
        "--chat-template={{ mood }}{{ messages[0].content }}",
        '--default-chat-template-kwargs={"mood": "so "}',
    ]
    with prepared_model(tiny_model, *flags) as prepared:
        assert prepared.chat_format.render(Chat("messages", HI)) == "so hi"
