"""One request under way: its choices in the journal, and their tokens as they come."""

import time
from typing import Any

from hotseat_engine.front.inputs.sequences import Job
from hotseat_engine.front.metrics import Timing
from hotseat_engine.front.outputs.choice_decoder import Choice, Delta
from hotseat_engine.front.replica import Replica
from hotseat_engine.front.requests.journal import Entry, Unread
from hotseat_engine.ipc.messages import Token
from hotseat_shared.refusal import Refusal


class Generation:
    """Opens the request in the journal. `close` it when its client is done or gone."""

    def __init__(self, replica: Replica, job: Job, choices: list[Choice], grammar_param: str | None) -> None:
        """The choices have been brought up to the job's progress."""
        self.origin = job.origin
        self.choices = choices
        self._journal, self._metrics = replica.journal, replica.metrics
        self._prompt_tokens = job.prompt_tokens
        self._grammar_param = grammar_param
        self._cached: dict[int, int] = {}
        self._unread = Unread()
        self._open: dict[int, tuple[Entry, Choice, Timing]] = {}
        most = replica.options.max_open_requests
        if self._journal.entries and len(self._journal.entries) + len(choices) > most:
            raise Refusal(429, f"the queue is full, with {most} open choices", code="queue_full")
        for choice, order, progress in zip(choices, job.orders, job.progress, strict=True):
            if not progress.finished:
                entry = self._journal.open(order, progress.tokens, self._unread)
                self._open[entry.order.request] = (entry, choice, Timing(entry.arrived, len(order.tokens)))

    @property
    def finished(self) -> bool:
        return not self._open

    @property
    def usage(self) -> dict[str, Any]:
        made = sum(choice.made for choice in self.choices)
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": made,
            "total_tokens": self._prompt_tokens + made,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached.values())},
        }

    async def news(self) -> None:
        """Waits until there may be something to take."""
        await self._unread.wait()

    def take(self) -> Delta | None:
        """What the next token of any choice brings, which may be no text. None if no token waits."""
        while self._open and (token := self._unread.take()):
            if isinstance(token, Refusal):
                raise token
            # The worker runs on until it hears that a stop string has ended a choice.
            if token.request in self._open:
                return self._delta(token)
        return None

    def close(self) -> None:
        for entry, _, _ in self._open.values():
            self._journal.close(entry)

    def _delta(self, token: Token) -> Delta:
        if token.token is None:
            if token.error:
                message = f"the grammar is too complex to follow here: {token.error.splitlines()[0][:300]}"
                raise Refusal(400, message, param=self._grammar_param)
            raise Refusal(500, "the model's logits were not numbers (NaN) for this request")
        entry, choice, timing = self._open[token.request]
        cached = min(token.cached, timing.prompt_tokens)
        # Samples of one prompt count it once.
        self._cached.setdefault(id(entry.order.tokens), cached)
        delta = choice.push(token.token, token)
        self._metrics.made(timing, time.monotonic(), began=token.began, cached=cached)
        if delta.finish:
            self._metrics.finished(timing, "stop" if delta.finish == "tool_calls" else delta.finish)
            self._journal.close(self._open.pop(token.request)[0])
        return delta
