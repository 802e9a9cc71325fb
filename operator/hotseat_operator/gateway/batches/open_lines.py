"""The lines of one queue that this gateway has claimed, from the claim until their results are stored."""

import asyncio
import logging
import time
from collections.abc import Callable, Container
from dataclasses import replace

from hotseat_operator.gateway.batches.objects import answered
from hotseat_operator.gateway.batches.schedule import Placement
from hotseat_operator.gateway.keys import Caller, Callers
from hotseat_operator.gateway.record import Recorder
from hotseat_operator.gateway.relay.body import Body
from hotseat_operator.gateway.relay.dispatch import Dispatcher, Exchange
from hotseat_operator.store.batch_lines import Line, Queue, Result
from hotseat_shared.backoff import Backoff
from hotseat_shared.http.refusal import Refusal
from hotseat_shared.http.routes import error_format

log = logging.getLogger(__name__)

# Lines wait this long for a model that is gone or broken, since somebody may be replacing it. Then they fail.
ABSENT_SECONDS = 120.0
# A line fails after this many errors of the server's own, since it may be their cause.
_ATTEMPTS = 3
_RETRY = Backoff(0.5, 10.0)
# If deferred lines get no answer for longer than this, their model is taken to be busy with other requests.
_STARVED_SECONDS = 30.0


class OpenLines:
    """Owns a task for each line, the results that are not stored yet, and the time that they have taken.

    The runner keeps `due` up to date. Each attempt at a line reads that anew, and is authorized anew.
    """

    def __init__(
        self,
        queue: Queue,
        endpoint: str,
        callers: Callers,
        dispatcher: Dispatcher,
        recorder: Recorder,
        refill: Callable[[], None],
    ) -> None:
        """It calls `refill` when enough lines have ended to be worth a transaction."""
        self.queue = queue
        self.results: list[Result] = []
        self.seconds = 0.0
        # The size of each line that has no stored result, by its number.
        self.sizes: dict[int, int] = {}
        # These are times of the monotonic clock.
        self.due = self.renewed = self._timed = self._last_answer = time.monotonic()
        self._endpoint = endpoint
        self._callers = callers
        self._dispatcher = dispatcher
        self._recorder = recorder
        self._refill = refill
        self._tasks: set[asyncio.Task[None]] = set()
        # Since when each name of a model or an adapter has been unable to serve.
        self._absent: dict[str, float] = {}

    def start(self, line: Line) -> None:
        # A line whose claim has lapsed may be claimed again by the gateway that still runs it.
        if line.number not in self.sizes:
            self.sizes[line.number] = line.size
            self._tasks.add(task := asyncio.create_task(self._run(line)))
            task.add_done_callback(self._tasks.discard)

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()

    def count_time(self, placement: Placement, share: float) -> None:
        """Adds this queue's share of the time since the last call, unless it was waiting by choice."""
        before, self._timed = self._timed, time.monotonic()
        behind = placement.gpus and self.due <= before
        working = placement.awake and self._timed < self._last_answer + _STARVED_SECONDS
        if behind or working or self._last_answer > before:
            self.seconds += share * (self._timed - before)

    def stored(self, results: list[Result]) -> None:
        """Forgets these, which are the first of its results."""
        del self.results[: len(results)]
        for result in results:
            del self.sizes[result.number]
        self.seconds = 0.0

    async def _run(self, line: Line) -> None:
        self.results.append(await self._answer(line))
        self._last_answer = time.monotonic()
        if 4 * len(self.results) >= len(self.sizes):
            self._refill()

    async def _answer(self, line: Line) -> Result:
        body, attempts, errors = Body.parse(line.content), 0, 0
        # A line that names no model keeps to the only one that there was, whichever come later.
        body = replace(body, model=body.model or self.queue.model)
        while True:
            # The runner soon takes back the lines of an owner who has no key.
            while (caller := self._callers.named(self.queue.owner)) is None:
                await asyncio.sleep(_RETRY.first)
            try:
                with self._recorder.batch_line(self._endpoint, caller.name) as record:
                    exchange = Exchange(
                        self._endpoint, body, self._reach(caller), record, deferred_until=self.due
                    )
                    result = answered(line, record.id, 200, await self._dispatcher.answer(exchange))
                self._absent.pop(body.model, None)
                return result
            except Refusal as error:
                refusal = error.with_traceback(None)
            except Exception:
                log.exception("batch %s: line %d has met an error", self.queue.batch, line.number)
                refusal = Refusal(500, "the gateway has met an error; its log has the cause")
            attempts, errors = attempts + 1, errors + (refusal.status in (500, 502))
            if errors == _ATTEMPTS or not self._may_pass(refusal, body.model):
                return answered(line, record.id, refusal.status, error_format(self._endpoint).body(refusal))
            await asyncio.sleep(_RETRY.delay(attempts))

    def _reach(self, caller: Caller) -> Container[str]:
        """A line keeps to the namespace in which its model was found, as long as its owner reaches that."""
        namespace = self.queue.model.partition("/")[0]
        return {namespace} if namespace in caller.reach else ()

    def _may_pass(self, refusal: Refusal, name: str) -> bool:
        """A lasting 503 is about the model. Any other lasting error is the line's own."""
        if (refusal.lasting and refusal.status == 503) or refusal.code == "model_not_found":
            return time.monotonic() - self._absent.setdefault(name, time.monotonic()) < ABSENT_SECONDS
        return not refusal.lasting and refusal.status in (429, 500, 502, 503)
