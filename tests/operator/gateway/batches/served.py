"""A real gateway before replicas that echo their prompts, for tests that use OpenAI's blocking client.

As a program, it is such a gateway on PostgreSQL, which a test can kill.
"""

import asyncio
import contextlib
import sys
import threading
from pathlib import Path

from aiohttp import web

from hotseat_engine.contract import DEADLINE_HEADER
from hotseat_operator.gateway.batches import runner
from hotseat_operator.store import batch_lines, batches
from hotseat_operator.store.database import Database
from hotseat_shared.http.refusal import Refusal
from hotseat_shared.http.routes import error_format
from tests.operator.gateway.fleet import running

MODELS = ("team/a", "team/b", "other/c")


class Replicas:
    """A body may have `errors`, the statuses of its first attempts, and `hold`, which waits for `go`.

    With `lasting`, those errors say that a retry is no use.
    """

    def __init__(self):
        # The model, the prompt and the seconds until it was due, of each request that has come.
        self.seen = []
        self.held = self.most_held = 0
        self.go = threading.Event()

    async def answer(self, request):
        body = await request.json()
        model, prompt = request.match_info["name"], body.get("prompt")
        attempt = sum(each[1] == prompt for each in self.seen) if "errors" in body else 0
        self.seen.append((model, prompt and prompt[:100], float(request.headers[DEADLINE_HEADER])))
        if statuses := body.get("errors", [])[attempt:]:
            refusal = Refusal(statuses[0], "no", param="prompt", lasting="lasting" in body)
            error = error_format(request.path).body(refusal)
            return web.Response(body=error, status=refusal.status, headers=refusal.headers)
        self.held += 1
        self.most_held = max(self.most_held, self.held)
        try:
            await asyncio.sleep(body.get("seconds", 0))
            while body.get("hold") and not self.go.is_set() and request.transport:
                await asyncio.sleep(0.1)
        finally:
            self.held -= 1
        usage = {"prompt_tokens": 3, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 1}}
        return web.json_response({"model": model, "text": prompt, "port": request.url.port, "usage": usage})


@contextlib.asynccontextmanager
async def _serving(replicas, database, keys=None):
    async with running(keys, replicas.answer, database=database) as fleet:
        for key in MODELS:
            fleet.apply(key, state="Awake" if key == "team/b" else "Asleep")
        yield fleet


@contextlib.contextmanager
def gateway_in_thread(replicas, database, keys=None):
    """Yields the gateway's fleet, and `call_soon_threadsafe` of the gateway's event loop."""
    loop, stack = asyncio.new_event_loop(), contextlib.AsyncExitStack()
    (thread := threading.Thread(target=loop.run_forever)).start()

    def finish(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    try:
        yield finish(stack.enter_async_context(_serving(replicas, database, keys))), loop.call_soon_threadsafe
    finally:
        finish(stack.aclose())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


async def _main(url, claim_seconds):
    batches.CLAIM_SECONDS = batch_lines.CLAIM_SECONDS = float(claim_seconds)
    runner.BUSY_SECONDS = runner.IDLE_SECONDS = 0.1
    database = Database.postgresql(url.encode) if "://" in url else Database.sqlite(Path(url))
    async with _serving(Replicas(), database) as fleet:
        print(fleet.url, flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(_main(*sys.argv[1:]))
