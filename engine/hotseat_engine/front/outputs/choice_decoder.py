"""Turns the tokens of one choice into events."""

from itertools import accumulate

from hotseat_engine.front.outputs.detokenizer import Detokenizer
from hotseat_engine.front.outputs.events import Delta, Event, Finish, Logprob, Reasoning, Text
from hotseat_engine.front.outputs.parsers.interface import ReplyFormat
from hotseat_engine.front.requests.request import GenerationRequest
from hotseat_engine.front.tokenizer import Tokenizer
from hotseat_engine.ipc.messages import Token


class ChoiceDecoder:
    """Owns the detokenizer and the output parser of one choice.

    All of its state follows from its tokens. So another replica can resume a stream: it pushes the tokens
    that the client has had into a new decoder. `event_stream.py` drives it.
    """

    def __init__(
        self,
        index: int,
        request: GenerationRequest,
        tokenizer: Tokenizer,
        continued: list[int],
        reply_format: ReplyFormat,
    ) -> None:
        """`continued` is the prompt if the choice continues its text, and is empty for a chat's reply."""
        self._index = index
        self._stopping, self._output = request.stopping, request.output
        self._continued = continued
        self._parser = reply_format.parser()
        hidden: frozenset[int] = frozenset()
        if request.output.skip_special_tokens:
            hidden = tokenizer.special - set(map(tokenizer.marker_id, reply_format.markers))
        self._detokenizer = Detokenizer(
            tokenizer, continued, self._stopping.strings, hidden=hidden, with_stop=self._output.include_stop
        )
        self._echo, self._echo_offsets = (
            _text_and_offsets(tokenizer, continued, hidden)
            if request.output.echo_prompt
            else (request.output.echo_text, [])
        )
        self._generated = 0
        # Reasoning comes first in a reply, so its tokens are all up to the last that gave any.
        self._reasoning_tokens = 0
        # The length of the choice's text so far.
        self._offset = len(self._echo or "")

    def push(self, token: int, result: Token | None = None) -> Delta:
        """`result` is what the worker said about the token. A token that is replayed has none."""
        stopping, detokenizer = self._stopping, self._detokenizer
        events = [] if self._generated else self._echo_events(result)
        if stopping.max_tokens == 0:
            only_echo = Finish("length")
            return Delta(self._index, [], [*events, only_echo], only_echo)
        self._generated += 1
        reason = result.finish if result else None
        shown = reason != "stop" or self._output.include_stop
        text = detokenizer.push(
            token if shown else None, last=bool(reason), may_stop=self._generated > stopping.min_tokens
        )
        stop: str | int | None = None
        if detokenizer.stopped is not None:
            reason, stop = "stop", detokenizer.stopped
        elif reason == "stop" and token in stopping.token_ids:
            stop = token
        if result and result.score:
            events.append(Logprob(token, result.score, self._offset))
        self._offset += detokenizer.last_length
        events += self._parser.push(text, last=bool(reason), stopped=reason == "stop")
        if any(type(event) is Reasoning for event in events):
            self._reasoning_tokens = self._generated
        if self._parser.done or (reason == "stop" and self._parser.calls_complete):
            finish = Finish("tool_calls", stop, self._reasoning_tokens)
        elif reason:
            finish = Finish(reason, stop, self._reasoning_tokens)
        else:
            return Delta(self._index, [token], events, None)
        return Delta(self._index, [token], [*events, finish], finish)

    def _echo_events(self, first: Token | None) -> list[Event]:
        if self._echo is None:
            return []
        events: list[Event] = [Text(self._echo)]
        if first and self._output.logprobs is not None:
            events += map(Logprob, self._continued, [None, *first.prompt_scores], self._echo_offsets)
        return events


def _text_and_offsets(
    tokenizer: Tokenizer, tokens: list[int], hidden: frozenset[int]
) -> tuple[str, list[int]]:
    """The text of the tokens, and where each one begins in it."""
    detokenizer = Detokenizer(tokenizer, [], [], hidden=hidden)
    texts = [detokenizer.push(token, last=count == len(tokens)) for count, token in enumerate(tokens, 1)]
    return "".join(texts), list(accumulate(map(len, texts[:-1]), initial=0))
