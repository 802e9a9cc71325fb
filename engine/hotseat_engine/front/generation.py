"""One request, from its checked prompt to its last piece of text."""

import hashlib
import secrets
import time
from array import array
from dataclasses import dataclass
from typing import Any

from hotseat_engine.contract import RESUME_FIELD, Origin
from hotseat_engine.core.batch import Sampling
from hotseat_engine.core.messages import Generate
from hotseat_engine.front.prepare import Prepared
from hotseat_engine.front.refusal import Refusal
from hotseat_engine.front.replica import Replica
from hotseat_engine.front.shapes import GenerationRequest
from hotseat_engine.front.text import TextStream


@dataclass(frozen=True)
class Delta:
    token: int
    text: str
    finish: str | None


def checked_order(
    prepared: Prepared, request: GenerationRequest, prompt: list[int], *, max_tokens: int | None, param: str
) -> Generate:
    """Nothing that a worker or a kernel cannot take gets past this. `param` names the prompt."""
    vocabulary, longest = prepared.setup.spec.vocab_size, prepared.setup.footprint.max_model_len
    if not prompt:
        raise Refusal(400, "the prompt has no tokens", param=param)
    resume = request.resume
    made = resume.tokens if resume else []
    for name, tokens in ((param, prompt), ("stop_token_ids", request.stop_token_ids), (RESUME_FIELD, made)):
        if tokens and not 0 <= min(tokens) <= max(tokens) < vocabulary:
            raise Refusal(400, f"{name} has a token id outside the vocabulary of {vocabulary}", param=name)
    if len(prompt) + (max_tokens or 1) > longest:
        raise Refusal(
            400,
            f"this model's maximum context length is {longest} tokens, and the request needs "
            f"{len(prompt)} for the prompt and {max_tokens or 1} for the answer. Shorten one of them.",
            param=param if len(prompt) >= longest else "max_tokens",
            code="context_length_exceeded",
        )
    seed = resume.origin.seed if resume else request.seed
    top_k = 1 if request.top_p == 0 else request.top_k or 0
    sampling = Sampling(
        temperature=1.0 if request.temperature is None else request.temperature,
        top_p=request.top_p or 1.0,
        top_k=top_k if 0 < top_k < vocabulary else 0,
        seed=secrets.randbits(63) if seed is None else seed % 2**63,
    )
    ends = frozenset() if request.ignore_eos else prepared.end_tokens
    limit = len(prompt) + max_tokens if max_tokens else longest
    if len(prompt) + len(made) >= limit:
        raise Refusal(400, f"the stream cannot go on here, past {limit} tokens", param=RESUME_FIELD)
    return Generate(0, prompt, limit, ends.union(request.stop_token_ids or ()), sampling)


def _fingerprint(prepared: Prepared, order: Generate) -> str:
    return hashlib.blake2b(
        prepared.identity.encode() + array("I", order.tokens).tobytes(), digest_size=8
    ).hexdigest()


class Generation:
    """Opens the request in the journal. `close` it when its client is done or gone."""

    def __init__(
        self,
        replica: Replica,
        prepared: Prepared,
        request: GenerationRequest,
        order: Generate,
        *,
        context: list[int],
    ) -> None:
        """`context` is the tokens whose text the answer continues."""
        resume, fingerprint = request.resume, _fingerprint(prepared, order)
        if resume and resume.origin.fingerprint != fingerprint:
            raise Refusal(409, "the model changed while this stream was under way", code="model_changed")
        fresh = Origin(secrets.token_hex(16), int(time.time()), order.sampling.seed, fingerprint)
        self.origin, made = (resume.origin, resume.tokens) if resume else (fresh, [])
        self._text = TextStream(prepared.tokenizer, context, request.stops)
        # The client has had this text, but for what the stream holds back.
        for token in made:
            self._text.push(token, last=False)
        self._journal, self._metrics = replica.journal, replica.metrics
        self._entry = self._journal.open(order, made)
        self._prompt_tokens = len(order.tokens)
        self._resumed_at = self._made = len(made)
        self._cached = 0

    @property
    def usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._made,
            "total_tokens": self._prompt_tokens + self._made,
            "prompt_tokens_details": {"cached_tokens": self._cached},
        }

    async def next(self) -> Delta:
        """The text of the next token, which may be empty. It is safe to cancel."""
        token = await self._entry.unread.get()
        if isinstance(token, Refusal):
            raise token
        if token.token is None:
            raise Refusal(500, "the model's logits were not numbers (NaN) for this request")
        if self._made == self._resumed_at:
            self._began(min(token.cached, self._prompt_tokens))
        self._made += 1
        self._metrics.generation_tokens.inc()
        text = self._text.push(None if token.finish == "stop" else token.token, last=token.finish is not None)
        finish = "stop" if self._text.stopped else token.finish
        if finish:
            self._metrics.finished(finish)
            self._metrics.latency.observe(time.monotonic() - self._entry.arrived)
            self.close()
        return Delta(token.token, text, finish)

    def close(self) -> None:
        self._journal.close(self._entry)

    def _began(self, cached: int) -> None:
        self._cached = cached
        self._metrics.first_token.observe(time.monotonic() - self._entry.arrived)
        self._metrics.prompt_tokens.inc(self._prompt_tokens)
        self._metrics.prefix_queries.inc(self._prompt_tokens)
        self._metrics.prefix_hits.inc(cached)
