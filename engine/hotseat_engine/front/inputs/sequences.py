"""Checks a request against its model, and makes it orders. What a worker cannot take stops here."""

import hashlib
import secrets
import time
from array import array
from dataclasses import dataclass

from hotseat_engine.contract import RESUME_FIELD, Origin, Progress
from hotseat_engine.front.apis.openai.protocol import MOST_CHOICES, ChatRequest, GenerationRequest
from hotseat_engine.front.prepare import Prepared
from hotseat_engine.front.requests.validation import bad
from hotseat_engine.ipc.messages import Generate, LogitsParams, SamplingParams
from hotseat_shared.refusal import Refusal

# OpenAI's default for a text completion. A chat goes on to the end of its context.
_COMPLETION_TOKENS = 16
_MOST_ECHOED = 2**19


@dataclass(frozen=True)
class Job:
    origin: Origin
    # For each choice: what is to be made, and what another replica has made of it.
    orders: list[Generate]
    progress: list[Progress]
    prompt_tokens: int


def job_for(
    prepared: Prepared, request: GenerationRequest, prompts: list[list[int]], grammar: str | None
) -> Job:
    request, chat = request.over(prepared.defaults), isinstance(request, ChatRequest)
    resume, vocabulary = request.resume, prepared.setup.spec.vocab_size
    if len(prompts) * request.n > MOST_CHOICES:
        raise bad("n", f"with {len(prompts)} prompts, that makes more than {MOST_CHOICES} choices")
    echoed = (
        sum(map(len, prompts)) * request.n * (1 + (request.alternatives or 0))
        if request.echo and not chat
        else 0
    )
    if echoed > _MOST_ECHOED:
        raise bad("echo", f"prompt tokens, times n, times 1 + logprobs, make more than {_MOST_ECHOED}")
    bias = {int(token): value for token, value in request.logit_bias.items()}
    for prompt in prompts:
        check_ids(prepared, "messages" if chat else "prompt", prompt)
    check_ids(prepared, "stop_token_ids", request.stop_token_ids)
    check_ids(prepared, "logit_bias", list(bias))
    fingerprint = _fingerprint(prepared, prompts)
    if resume and resume.origin.fingerprint != fingerprint:
        raise Refusal(409, "the model changed while this stream was under way", code="model_changed")
    seed = secrets.randbits(63) if request.seed is None else request.seed
    origin = (
        resume.origin
        if resume
        else Origin(secrets.token_hex(16), int(time.time()), seed % 2**63, fingerprint)
    )
    top_k = 1 if request.top_p == 0 else request.top_k
    # A grammar's last token is the model's end token.
    ends = (frozenset() if request.ignore_eos and not grammar else prepared.end_tokens).union(
        request.stop_token_ids
    )
    if request.min_tokens and len(ends) >= vocabulary:
        raise bad("stop_token_ids", "with min_tokens, it leaves no token to pick")

    orders: list[Generate] = []
    progress: list[Progress] = []
    for prompt in prompts:
        limit = len(prompt) + _most_tokens(prepared, request, len(prompt))
        logits_params = LogitsParams(
            prompt_length=len(prompt),
            bias=bias,
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            repetition_penalty=request.repetition_penalty,
            min_tokens=request.min_tokens,
            grammar=grammar,
            logprobs=request.alternatives,
            score_prompt=request.echo and not chat and request.alternatives is not None,
        )
        for sample in range(request.n):
            # With a seed, a prompt gets the same answers in a list as alone.
            own_seed = (origin.seed + (len(orders) if request.seed is None else sample)) % 2**63
            sampling = SamplingParams(
                request.temperature,
                request.top_p or 1.0,
                top_k if 0 < top_k < vocabulary else 0,
                own_seed,
                request.min_p,
            )
            progress.append(resume.choices.get(len(orders), Progress()) if resume else Progress())
            check_ids(prepared, RESUME_FIELD, progress[-1].tokens)
            if len(prompt) + len(progress[-1].tokens) >= limit + progress[-1].finished:
                raise bad(RESUME_FIELD, f"the stream cannot go on here, past {limit} tokens")
            plain = logits_params == LogitsParams(len(prompt))
            orders.append(
                Generate(0, prompt, limit, ends, sampling, logits_params=None if plain else logits_params)
            )
    return Job(origin, orders, progress, sum(map(len, prompts)))


def check_ids(prepared: Prepared, param: str, tokens: list[int]) -> None:
    vocabulary = prepared.setup.spec.vocab_size
    if tokens and not 0 <= min(tokens) <= max(tokens) < vocabulary:
        raise bad(param, f"it has a token id outside the vocabulary of {vocabulary}")


def _most_tokens(prepared: Prepared, request: GenerationRequest, prompt: int) -> int:
    chat, longest = isinstance(request, ChatRequest), prepared.setup.footprint.max_model_len
    param, asked = "max_tokens", request.max_tokens
    if request.max_completion_tokens:
        param, asked = "max_completion_tokens", request.max_completion_tokens
    if not prompt:
        raise bad("messages" if chat else "prompt", "it has no tokens")
    if asked == 0 and (chat or not request.echo):
        raise bad(param, "it must be at least 1, except in a completion with echo")
    if prompt + (asked or 1) > longest:
        raise Refusal(
            400,
            f"this model's maximum context length is {longest} tokens, and the request needs "
            f"{prompt} for the prompt and {asked or 1} for the answer. Shorten one of them.",
            param=param if prompt < longest else "messages" if chat else "prompt",
            code="context_length_exceeded",
        )
    default = max(prepared.defaults.max_tokens or longest if chat else _COMPLETION_TOKENS, request.min_tokens)
    most = min(default, longest - prompt) if asked is None else asked
    if request.min_tokens > most:
        raise bad("min_tokens", f"it is more than the {most} tokens that the answer can have")
    # An echo alone still takes a step, whose token is dropped.
    return max(most, 1)


def _fingerprint(prepared: Prepared, prompts: list[list[int]]) -> str:
    digest = hashlib.blake2b(prepared.identity.encode(), digest_size=8)
    for prompt in prompts:
        digest.update(array("I", [len(prompt), *prompt]))
    return digest.hexdigest()
