"""Checks a request against its model, and makes the sequence that a worker runs for each choice.

Whatever a worker could not take is refused here, before the request enters the journal and wakes the model.
"""

import hashlib
import secrets
import time
from array import array
from dataclasses import dataclass
from typing import TypeVar

from hotseat_engine.contract import RESUME_FIELD, Origin, Progress
from hotseat_engine.front.inputs.prompts import check_token_ids
from hotseat_engine.front.prepare import Prepared
from hotseat_engine.front.requests.request import MAX_CHOICES, Chat, GenerationRequest, Sampling, Stopping
from hotseat_engine.front.requests.validation import invalid
from hotseat_engine.ipc.messages import Generate, LogitsParams, SamplingParams, Standing, StoredAdapter, Tile
from hotseat_shared.http.refusal import ContextOverflow, Refusal

# The most tokens, with their alternatives, that one response may echo.
_MAX_ECHOED = 2**19

T = TypeVar("T")


@dataclass(frozen=True)
class Sequences:
    origin: Origin
    # For each choice: what the worker is to generate, and how much of that an earlier replica has generated.
    choices: list[tuple[Generate, Progress]]


def sequences_for(
    prepared: Prepared,
    request: GenerationRequest,
    prompts: list[list[int]],
    grammar: str | None,
    standing: Standing,
    adapter: StoredAdapter | None = None,
    tiles: tuple[Tile, ...] = (),
) -> Sequences:
    check_settings(prepared, request, len(prompts))
    _check_prompts(prepared, request, prompts)
    identity = prepared.identity + (adapter.digest if adapter else "") + request.cache_salt
    origin = _origin(request, fingerprint(identity, prompts, tiles))
    stop_tokens = _stop_tokens(prepared, request.stopping, grammar)
    resumed = request.resume.choices if request.resume else {}
    choices: list[tuple[Generate, Progress]] = []
    for prompt in prompts:
        limit = len(prompt) + max_tokens_after(prepared, request, len(prompt))
        logits_params = _logits_params(prepared, request, len(prompt), grammar)
        for sample in range(request.n):
            # With a seed of the client's, a prompt gets the same answers in a list as alone.
            seed = origin.seed + (len(choices) if request.sampling.seed is None else sample)
            sampling = _sampling_params(prepared, request.sampling, seed % 2**63)
            progress = resumed.get(len(choices), Progress())
            check_token_ids(prepared, RESUME_FIELD, progress.tokens)
            if len(prompt) + len(progress.tokens) >= limit + progress.finished:
                raise invalid(RESUME_FIELD, f"the stream cannot go on here, past {limit} tokens")
            sequence = Generate(
                0,
                prompt,
                limit,
                stop_tokens,
                sampling,
                logits_params=logits_params,
                adapter=adapter,
                cache_salt=request.cache_salt,
                tiles=tiles,
                standing=standing,
            )
            choices.append((sequence, progress))
    return Sequences(origin, choices)


def fingerprint(weights_identity: str, prompts: list[list[int]], tiles: tuple[Tile, ...] = ()) -> str:
    """Names the weights, prompts and images. It must not change, since streams resume across releases."""
    digest = hashlib.blake2b(weights_identity.encode(), digest_size=8)
    for prompt in prompts:
        digest.update(array("I", [len(prompt), *prompt]))
    for tile in tiles:
        digest.update(tile.digest)
    return digest.hexdigest()


def check_settings(prepared: Prepared, request: GenerationRequest, prompts: int) -> None:
    """The checks that need no tokens, so that they can come before the work of tokenizing."""
    if prompts * request.n > MAX_CHOICES:
        raise invalid("n", f"with {prompts} prompts, that makes more than {MAX_CHOICES} choices")
    check_token_ids(prepared, "stop_token_ids", request.stopping.token_ids)
    check_token_ids(prepared, "logit_bias", list(request.sampling.logit_bias))


def _check_prompts(prepared: Prepared, request: GenerationRequest, prompts: list[list[int]]) -> None:
    output = request.output
    if output.echo_prompt and sum(map(len, prompts)) * request.n * (1 + (output.logprobs or 0)) > _MAX_ECHOED:
        raise invalid("echo", f"prompt tokens, times n, times 1 + logprobs, make more than {_MAX_ECHOED}")
    for prompt in prompts:
        check_token_ids(prepared, request.prompt.param, prompt)


def _origin(request: GenerationRequest, own_fingerprint: str) -> Origin:
    """A resumed stream keeps the id, time and seed that its first replica chose."""
    if request.resume:
        if request.resume.origin.fingerprint != own_fingerprint:
            images = isinstance(request.prompt, Chat) and request.prompt.images
            changed = "the model or an image" if images else "the model"
            raise Refusal(409, f"{changed} changed while this stream was under way", code="model_changed")
        return request.resume.origin
    seed = _or_default(request.sampling.seed, secrets.randbits(63))
    return Origin(secrets.token_hex(16), int(time.time()), seed % 2**63, own_fingerprint)


def _stop_tokens(prepared: Prepared, stopping: Stopping, grammar: str | None) -> frozenset[int]:
    # A grammar ends with the model's end token, so `ignore_eos` cannot apply to it.
    own = frozenset() if stopping.ignore_eos and not grammar else prepared.end_tokens
    tokens = own.union(stopping.token_ids)
    if stopping.min_tokens and len(tokens) >= prepared.setup.spec.vocab_size:
        raise invalid("stop_token_ids", "with min_tokens, it leaves no token to pick")
    return tokens


def max_tokens_after(prepared: Prepared, request: GenerationRequest, prompt_length: int) -> int:
    """The most tokens that an answer may have. It refuses a prompt that leaves no room for the answer."""
    stopping, longest = request.stopping, prepared.setup.footprint.max_model_len
    asked = stopping.max_tokens
    if not prompt_length:
        raise invalid(request.prompt.param, "it has no tokens")
    if asked == 0 and not request.output.echo_prompt:
        raise invalid(stopping.max_tokens_param, "it must be at least 1, except in a completion with echo")
    if prompt_length + (asked or 1) > longest:
        raise ContextOverflow(
            f"this model's maximum context length is {longest} tokens, and the request needs "
            f"{prompt_length} for the prompt and {asked or 1} for the answer. Shorten one of them.",
            param=stopping.max_tokens_param if prompt_length < longest else request.prompt.param,
            tokens=prompt_length + (asked or 1),
            longest=longest,
        )
    default = max(stopping.default_max_tokens or prepared.defaults.max_tokens or longest, stopping.min_tokens)
    most = _or_default(asked, min(default, longest - prompt_length))
    if stopping.min_tokens > most:
        raise invalid("min_tokens", f"it is more than the {most} tokens that the answer can have")
    # A request for the echo alone still takes one step, whose token is dropped.
    return max(most, 1)


def _sampling_params(prepared: Prepared, sampling: Sampling, seed: int) -> SamplingParams:
    defaults = prepared.defaults
    top_p = _or_default(sampling.top_p, defaults.top_p)
    # A `top_p` of 0 keeps only the best token.
    top_k = 1 if top_p == 0 else _or_default(sampling.top_k, defaults.top_k)
    return SamplingParams(
        temperature=_or_default(sampling.temperature, defaults.temperature),
        top_p=top_p or 1.0,
        top_k=top_k if 0 < top_k < prepared.setup.spec.vocab_size else 0,
        seed=seed,
        min_p=_or_default(sampling.min_p, defaults.min_p),
    )


def _logits_params(
    prepared: Prepared, request: GenerationRequest, prompt_length: int, grammar: str | None
) -> LogitsParams | None:
    """Returns None for a plain draw, for which the worker does less."""
    sampling, output = request.sampling, request.output
    params = LogitsParams(
        prompt_length=prompt_length,
        bias=sampling.logit_bias,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        repetition_penalty=_or_default(sampling.repetition_penalty, prepared.defaults.repetition_penalty),
        min_tokens=request.stopping.min_tokens,
        grammar=grammar,
        logprobs=output.logprobs,
        score_prompt=output.echo_prompt and output.logprobs is not None,
    )
    return None if params == LogitsParams(prompt_length) else params


def _or_default(value: T | None, default: T) -> T:
    return default if value is None else value
