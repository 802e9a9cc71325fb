"""What a worker keeps for a request that asks for more than a plain draw: counts, a grammar, scores."""

import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from hotseat_engine.ipc.messages import Generate, LogitsParams, Score, Token
from hotseat_engine.ipc.vocabulary import compiled

# Masks are made within the step, so a grammar gets this much time for them, and this much a token.
_MASK_SECONDS, _MASK_SECONDS_A_TOKEN = 0.5, 0.02
_CACHED_GRAMMARS, _COPIES_A_STEP = 16, 8


class LogitsProcessor:
    """All of it follows from the request's tokens, so a new worker makes the same guide again."""

    def __init__(
        self, request: Generate, logits_params: LogitsParams, matcher: LLMatcher | None = None
    ) -> None:
        made = request.tokens[logits_params.prompt_length :]
        self.logits_params = logits_params
        self.counts = Counter(made)
        self.seen = set(request.tokens) if logits_params.repetition_penalty != 1 else set()
        # Of the token just picked, and of the prompt's from its second on.
        self.score: Score | None = None
        self.prompt_scores: list[Score] = []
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
        """One bit for each token that may come next, or None if all may."""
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
        # A grammar that has come to its end goes before `min_tokens`.
        return without_ends if without_ends.any() else bits

    def accept(self, token: Token) -> None:
        """Takes in the step's result, and adds to it what the request asked to know."""
        token.score, token.error = self.score, self.error
        token.prompt_scores, self.prompt_scores = self.prompt_scores, []
        if token.token is not None and not token.finish:
            self._made += 1
            self.counts[token.token] += 1
            self.seen.add(token.token)
            if self._matcher:
                self._matcher.consume_token(token.token)


class LogitsProcessors:
    """By request. Each grammar compiles once, in a thread, while other requests go on."""

    def __init__(self, vocabulary: LLTokenizer | None) -> None:
        self.ready: dict[int, LogitsProcessor] = {}
        self.compiling: dict[int, tuple[Generate, LogitsParams, Future[LLMatcher]]] = {}
        self._matchers: dict[str, Future[LLMatcher]] = {}
        self._vocabulary = vocabulary
        self._threads = ThreadPoolExecutor(4)

    def admit(self, request: Generate) -> bool:
        """False if it must wait until `compiled` gives it back."""
        logits_params, vocabulary = request.logits_params, self._vocabulary
        if logits_params is None:
            return True
        if (grammar := logits_params.grammar) is None:
            self.ready[request.request] = LogitsProcessor(request, logits_params)
            return True
        if vocabulary is None:
            raise ValueError("a request has a grammar, and the worker could not read the vocabulary")
        matcher = self._matchers.pop(grammar, None) or self._threads.submit(compiled, vocabulary, grammar)
        self._matchers[grammar], self.compiling[request.request] = matcher, (request, logits_params, matcher)
        if len(self._matchers) > _CACHED_GRAMMARS:
            del self._matchers[next(iter(self._matchers))]
        return False

    def compiled(self) -> list[Generate]:
        """A large grammar takes a moment to copy, so only a few are given out before the next step."""
        done = [each for each in self.compiling.values() if each[2].done()][:_COPIES_A_STEP]
        for request, logits_params, matcher in done:
            del self.compiling[request.request]
            self.ready[request.request] = LogitsProcessor(
                request, logits_params, matcher.result().deep_copy()
            )
        return [request for request, _, _ in done]

    def accept(self, token: Token) -> Token:
        if processor := self.ready.get(token.request):
            processor.accept(token)
            if token.finish:
                del self.ready[token.request]
        return token

    def drop(self, request_id: int) -> None:
        self.ready.pop(request_id, None)
        self.compiling.pop(request_id, None)
