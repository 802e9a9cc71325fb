"""One choice of an answer: from its tokens to what its client is told of each."""

import hashlib
from dataclasses import dataclass, field
from itertools import accumulate

from hotseat_engine.front.apis.openai.protocol import ChatRequest, GenerationRequest
from hotseat_engine.front.outputs.detokenizer import TextStream
from hotseat_engine.front.outputs.parsers.json_parser import Expected, Part, Reply
from hotseat_engine.front.tokenizer import Tokenizer
from hotseat_engine.ipc.messages import Generate, Score, Token


@dataclass(frozen=True)
class Scored:
    token: int
    # None for a prompt's first token, which nothing predicts.
    score: Score | None
    # Where its text begins in the choice's.
    offset: int


@dataclass
class Delta:
    choice: int
    tokens: list[int]
    # Each with the number of the call that it is part of.
    parts: list[tuple[Part, int]]
    scores: list[Scored] = field(default_factory=list)
    finish: str | None = None
    # The stop string or token that ended it, unless that was the model's own.
    stop_reason: str | int | None = None


class Choice:
    """It holds nothing but what follows from its tokens, so pushing them again brings it back."""

    def __init__(
        self,
        index: int,
        tokenizer: Tokenizer,
        request: GenerationRequest,
        order: Generate,
        expected: Expected,
    ) -> None:
        self.index = index
        self.made = 0
        self._tokenizer = tokenizer
        self._request = request
        self._prompt = order.tokens
        self._reply = Reply(expected)
        self._calls = self._offset = 0
        self._text = TextStream(
            tokenizer,
            [] if isinstance(request, ChatRequest) else order.tokens,
            request.stops,
            hidden=tokenizer.special - set(map(tokenizer.single, expected.markers))
            if request.skip_special_tokens
            else (),
            with_stop=request.include_stop_str_in_output,
        )
        self._echoed, self._offsets = self._prompt_text() if request.echo else ("", [])

    def push(self, token: int, result: Token | None = None) -> Delta:
        """`result` is the worker's account of the token. One that is only replayed has none."""
        request, finish = self._request, result.finish if result else None
        delta = Delta(self.index, tokens=[token], parts=[])
        if not self.made and request.echo:
            delta.parts.append((Part("content", self._echoed), 0))
            self._offset = len(self._echoed)
            if result and request.alternatives is not None:
                delta.scores += map(Scored, self._prompt, [None, *result.prompt_scores], self._offsets)
        if request.only_echoes:
            delta.tokens, delta.finish = [], "length"
            return delta
        self.made += 1
        shown = finish != "stop" or request.include_stop_str_in_output
        text = self._text.push(
            token if shown else None, last=bool(finish), may_stop=self.made > request.min_tokens
        )
        if self._text.stopped is not None:
            finish, delta.stop_reason = "stop", self._text.stopped
        elif finish == "stop" and token in request.stop_token_ids:
            delta.stop_reason = token
        if result and result.score:
            delta.scores.append(Scored(token, result.score, self._offset))
        self._offset += self._text.last_length
        for part in self._reply.push(text, last=bool(finish)):
            self._calls += part.kind == "name"
            delta.parts.append((part, self._calls - 1))
        delta.finish = (
            "tool_calls"
            if self._reply.done or (finish == "stop" and self._calls and not self._reply.in_call)
            else finish
        )
        return delta

    def _prompt_text(self) -> tuple[str, list[int]]:
        """What is echoed, and for a completion where each token begins in that."""
        if isinstance(self._request, ChatRequest):
            last = self._request.messages[-1]
            return last.text if last.role == "assistant" else "", []
        stream = TextStream(self._tokenizer, [], [], hidden=self._text.hidden)
        pieces = [
            stream.push(token, last=at == len(self._prompt)) for at, token in enumerate(self._prompt, 1)
        ]
        return "".join(pieces), list(accumulate(map(len, pieces[:-1]), initial=0))


def call_id(answer: str, choice: int, call: int) -> str:
    return "call_" + hashlib.blake2b(f"{answer}/{choice}/{call}".encode(), digest_size=12).hexdigest()
