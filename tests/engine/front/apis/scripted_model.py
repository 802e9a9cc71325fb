"""A real front and gateway whose worker says what a test tells it to, and the official clients for them."""

import asyncio
import contextlib
import json

import aiohttp
import anthropic
import openai

from hotseat_engine.ipc.messages import Generate, Logprobs, Token
from tests.engine.front.http.scripted import doors

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}


def call(name, arguments):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return f'<tool_call>\n{{"name": "{name}", "arguments": {text}}}\n</tool_call>'


class ScriptedModel:
    def __init__(self, both):
        self.both, self.tokenizer = both, both.replica.prepared.tokenizer
        # What the model answers, in turn. It repeats the last.
        self.replies = ["Hello."]
        self.cached = 0
        # The worker falls silent after this many tokens.
        self.most = None
        self.asked = []
        both.replica.journal.connect(self._work)

    @property
    def prompt(self):
        return self.tokenizer.decode(self.asked[-1].tokens)

    def _work(self, message):
        if not isinstance(message, Generate):
            return
        self.asked.append(message)
        journal = self.both.replica.journal
        reply = self.replies.pop(0) if self.replies[1:] else self.replies[0]
        tokens = [*self.tokenizer.encode(reply, special=False), self.tokenizer.end_token]
        rest = tokens[len(journal.entries[message.request_id].made) :][: message.limit - len(message.tokens)]
        scored = message.logits_params and message.logits_params.logprobs is not None
        made = [
            Token(
                message.request_id,
                each,
                None,
                self.cached,
                0,
                Logprobs(-1.0, [(each, -1.0)]) if scored else None,
            )
            for each in rest
        ]
        made[-1].finish = "stop" if rest[-1] == self.tokenizer.end_token else "length"
        asyncio.get_running_loop().call_soon(journal.record, made[: self.most])

    async def post(self, path, body, port=None, headers=None):
        url = f"http://127.0.0.1:{port or self.both.gateway}{path}"
        async with aiohttp.request("POST", url, json={"model": "m"} | body, headers=headers) as answer:
            return answer.status, await answer.text()


def events_of(stream):
    """The data of each event, whose name must be its type."""
    events = []
    for text in stream.split("\n\n"):
        if text and not text.startswith(":"):
            name, data = text.split("\n")
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {events[-1]['type']}"
    return events


@contextlib.asynccontextmanager
async def served(prepared, state_dir, *flags):
    async with doors(prepared, state_dir, *flags) as both, contextlib.AsyncExitStack() as stack:
        model, url = ScriptedModel(both), f"http://127.0.0.1:{both.gateway}"
        # Without certificates to load, a client is made at once.
        settings = {"api_key": "k", "max_retries": 0, "_strict_response_validation": True}
        model.openai = await stack.enter_async_context(
            openai.AsyncOpenAI(
                base_url=f"{url}/v1", http_client=openai.DefaultAsyncHttpxClient(verify=False), **settings
            )
        )
        model.anthropic = await stack.enter_async_context(
            anthropic.AsyncAnthropic(
                base_url=url,
                http_client=anthropic.DefaultAsyncHttpxClient(verify=False),
                timeout=60,
                **settings,
            )
        )
        yield model
        assert not both.replica.journal.entries
