"""One request under way: its choices in the journal, and the events that their tokens become."""

import time
from dataclasses import dataclass

from hotseat_engine.contract import Progress
from hotseat_engine.front.meter import current_meter
from hotseat_engine.front.metrics import Metrics, Timing
from hotseat_engine.front.outputs.choice_decoder import ChoiceDecoder
from hotseat_engine.front.outputs.events import Delta, Usage
from hotseat_engine.front.requests.journal import Entry, Journal, Unread
from hotseat_engine.ipc.messages import Generate, Token
from hotseat_shared.http.refusal import Refusal


@dataclass(frozen=True)
class Choice:
    # What the worker is to generate, and how much of that an earlier replica has generated.
    sequence: Generate
    progress: Progress
    decoder: ChoiceDecoder


class EventStream:
    """Owns one request's entries in the journal, from `open` to `close`, and counts its usage.

    A reader calls `wait` and then `take`, until the stream is `finished`. The readers are in
    `http/responses.py`. Pauses and worker crashes do not show here, because the journal carries on.
    """

    def __init__(
        self,
        journal: Journal,
        metrics: Metrics,
        choices: list[Choice],
        usage: Usage,
        grammar_param: str | None,
    ) -> None:
        """`grammar_param` is the parameter that an error names if the request's grammar fails."""
        self.usage = usage
        self._journal = journal
        self._metrics = metrics
        self._meter = current_meter()
        self._choices = choices
        self._grammar_param = grammar_param
        self._unread: Unread[Token] = Unread()
        # The unfinished choices, by their number in the journal.
        self._open: dict[int, tuple[Entry, ChoiceDecoder, Timing]] = {}
        # The identities of the prompts whose cached tokens have been counted.
        self._counted: set[int] = set()

    def replay(self) -> list[Delta]:
        """Decodes the tokens that an earlier replica generated. The client has had these deltas already."""
        deltas = [choice.decoder.push(token) for choice in self._choices for token in choice.progress.tokens]
        self.usage.completion_tokens += sum(len(delta.tokens) for delta in deltas)
        return deltas

    def open(self, max_entries: int) -> None:
        """Enters the unfinished choices in the journal."""
        if not self._journal.has_room(self._choices[0].sequence.standing, len(self._choices), max_entries):
            raise Refusal(429, f"the queue is full, with {max_entries} open choices", code="queue_full")
        for choice in self._choices:
            if not choice.progress.finished:
                entry = self._journal.open(choice.sequence, choice.progress.tokens, self._unread)
                timing = Timing(entry.arrived, len(choice.sequence.tokens))
                self._open[entry.request.request_id] = (entry, choice.decoder, timing)

    @property
    def finished(self) -> bool:
        return not self._open

    async def wait(self) -> None:
        """Returns when there may be something to take."""
        await self._unread.wait()

    def take(self) -> Delta | None:
        """The delta of the next token of any choice, or None if no token waits. May raise a `Refusal`."""
        while self._open and (token := self._unread.take()):
            if isinstance(token, Refusal):
                raise token
            # A choice that a stop string has ended still gets tokens, until the worker hears of that.
            if token.request_id in self._open:
                return self._decode(token)
        return None

    def close(self) -> None:
        """Aborts the choices that have not finished. It may be called more than once."""
        for entry, _, _ in self._open.values():
            self._journal.close(entry)

    def _decode(self, token: Token) -> Delta:
        if token.token is None:
            if token.error:
                message = f"the grammar is too complex to follow here: {token.error.splitlines()[0][:300]}"
                raise Refusal(400, message, param=self._grammar_param)
            raise Refusal(500, "the model's logits were not numbers (NaN) for this request")
        entry, decoder, timing = self._open[token.request_id]
        cached = min(token.cached, timing.prompt_tokens)
        # The choices of one prompt share its list of tokens, and only the first to run counts.
        if not timing.tokens and id(entry.request.tokens) not in self._counted:
            self._counted.add(id(entry.request.tokens))
            self.usage.cached_tokens += cached
        delta = decoder.push(token.token, token)
        self.usage.completion_tokens += len(delta.tokens)
        self._metrics.generated(timing, time.monotonic(), began=token.began, cached=cached)
        meter, usage = self._meter, self.usage
        meter.note_result(token.began, token=True)
        meter.prompt_tokens, meter.cached_tokens = usage.prompt_tokens, usage.cached_tokens
        meter.output_tokens = usage.completion_tokens
        if finish := delta.finish:
            self._metrics.finished(timing, "stop" if finish.reason == "tool_calls" else finish.reason)
            self._journal.close(self._open.pop(token.request_id)[0])
        return delta
