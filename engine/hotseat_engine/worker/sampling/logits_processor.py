"""The state of requests that need more than plain sampling: token counts for penalties, and grammars."""

import itertools
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from hotseat_engine.ipc.messages import Generate, LogitsParams, Token
from hotseat_engine.ipc.vocabulary import compiled
from hotseat_engine.scheduler.sequence import Batch

# Masks are made within the step, so a grammar has a reserve of time for them, which each token tops up.
_MASK_SECONDS, _MASK_SECONDS_A_TOKEN = 0.5, 0.02
_CACHED_GRAMMARS, _COPIES_A_STEP = 16, 8


class LogitsProcessor:
    """Owns one request's token counts and grammar matcher, which `adjustments.py` applies to its logits.

    All of that follows from the request's tokens, so a restarted worker rebuilds the same processor.
    """

    def __init__(
        self, request: Generate, logits_params: LogitsParams, matcher: LLMatcher | None = None
    ) -> None:
        made = request.tokens[logits_params.prompt_length :]
        self.request_id = request.request_id
        self.logits_params = logits_params
        self.counts = Counter(made)
        self.seen = set(request.tokens) if logits_params.repetition_penalty != 1 else set()
        self._ends = sorted(request.stop_tokens)
        self._made = len(made)
        self._matcher = matcher
        self._time_left = _MASK_SECONDS
        if matcher:
            matcher.consume_tokens(made)

    @property
    def error(self) -> str | None:
        if self._time_left < 0:
            return "working out its next tokens takes too long"
        return (self._matcher.get_error() or None) if self._matcher else None

    def allowed(self, vocabulary: int) -> np.ndarray | None:
        """Returns a bit for each token, set if it may come next, or None if all may."""
        early = self._made < self.logits_params.min_tokens
        if self._matcher is None and not early:
            return None
        width = -(-vocabulary // 8)
        bits = np.full(width, 255, np.uint8)
        if self._matcher:
            began = time.thread_time()
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)[:width]
            saved = _MASK_SECONDS_A_TOKEN - (time.thread_time() - began)
            self._time_left = min(self._time_left + saved, _MASK_SECONDS)
        if not early:
            return bits
        without_ends = bits.copy()
        for token in (token for token in self._ends if token < vocabulary):
            without_ends[token // 8] &= 255 - (1 << token % 8)
        # If the grammar allows nothing but an end, it overrides `min_tokens`.
        return without_ends if without_ends.any() else bits

    def accept(self, token: int) -> None:
        """Takes in a token that the sequence goes on from."""
        self._made += 1
        self.counts[token] += 1
        self.seen.add(token)
        if self._matcher:
            self._matcher.consume_token(token)


class _Compiling(NamedTuple):
    request: Generate
    logits_params: LogitsParams
    matcher: Future[LLMatcher]


class LogitsProcessors:
    """Owns the processor of each request that has one, and a small cache of compiled grammars.

    A grammar compiles in a thread while other requests go on, and its request is scheduled only afterwards.
    `adjustments.py` applies the processors to logits.
    """

    def __init__(self, vocabulary: LLTokenizer | None) -> None:
        self.compiling: dict[int, _Compiling] = {}
        self._ready: dict[int, LogitsProcessor] = {}
        # By grammar, with the least recently used first.
        self._matchers: dict[str, Future[LLMatcher]] = {}
        self._vocabulary = vocabulary
        self._threads = ThreadPoolExecutor(4)

    def add(self, request: Generate) -> bool:
        """Returns whether the request can be scheduled now. If not, `take_compiled` returns it later."""
        logits_params, vocabulary = request.logits_params, self._vocabulary
        if logits_params is None:
            return True
        if (grammar := logits_params.grammar) is None:
            self._ready[request.request_id] = LogitsProcessor(request, logits_params)
            return True
        if vocabulary is None:
            raise ValueError("a request has a grammar, and the worker could not read the vocabulary")
        matcher = self._matchers.pop(grammar, None) or self._threads.submit(compiled, vocabulary, grammar)
        self._matchers[grammar] = matcher
        if len(self._matchers) > _CACHED_GRAMMARS:
            del self._matchers[next(iter(self._matchers))]
        self.compiling[request.request_id] = _Compiling(request, logits_params, matcher)
        return False

    def take_compiled(self) -> list[Generate]:
        """Returns requests whose grammars are ready. Copying one is slow, so it returns few, key by key."""
        by_share: dict[tuple[str, bool], list[_Compiling]] = {}
        for entry in self.compiling.values():
            if entry.matcher.done():
                by_share.setdefault(entry.request.standing.share, []).append(entry)
        in_turn = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*by_share.values())))
        done = list(itertools.islice(in_turn, _COPIES_A_STEP))
        for request, logits_params, matcher in done:
            processor = LogitsProcessor(request, logits_params, matcher.result().deep_copy())
            self._ready[processor.request_id] = processor
            del self.compiling[processor.request_id]
        return [entry.request for entry in done]

    def of(self, batch: Batch) -> list[LogitsProcessor | None]:
        """Returns an entry for each sequence, or an empty list if no request has a processor."""
        return [self._ready.get(sequence.id) for sequence, _ in batch] if self._ready else []

    def accept(self, tokens: list[Token]) -> None:
        """Advances each processor by its request's new token, and puts a grammar's error in that token."""
        if not self._ready:
            return
        for token in tokens:
            if processor := self._ready.get(token.request_id):
                token.error = processor.error
                if token.finish:
                    del self._ready[token.request_id]
                elif token.token is not None:
                    processor.accept(token.token)

    def remove(self, request_id: int) -> None:
        self._ready.pop(request_id, None)
        self.compiling.pop(request_id, None)
