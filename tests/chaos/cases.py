"""The models of a chaos run, and their requests, in each API and as lines of a batch.

Between them the models are quantized, adapted, windowed and recurrent, and they see, embed and rerank.
"""

import functools
import itertools
import random

import anthropic
import numpy as np

from tests.adapters import write_tiny_adapter
from tests.asking import Answer, ask, ask_about, embed, rerank
from tests.batching import ended, results, submit
from tests.engine.references import save_tiny
from tests.engine.vision_models import picture, save_vision
from tests.models import write_tiny_model
from tests.pooling_models import write_embedder, write_reranker
from tests.quantized import write_tiny_quantized

TEXT_MODELS, OTHER_MODELS = ["a", "b", "c"], ["embedder", "reranker", "vision"]
MODELS = TEXT_MODELS + OTHER_MODELS
# These have more adapters than slots. Whichever two models share a device, one of them is among these.
ADAPTERS = {model: [f"{model}{index}" for index in range(4)] for model in ("a", "b")}
# Each model has this many different requests.
CASES = 24
# A later case is larger, and is asked less often, as in real traffic.
WEIGHTS = [1 / (2 + seed) for seed in range(CASES)]
# The texts that share a step decide the order of its sums, and so the last bits of their results.
TOLERANCE = 1e-4
# Two models fit on a device while their requests are short. This prompt needs a grant that pauses the other.
LONG_PROMPT = "".join(random.Random(0).choices("abcdefgh ", k=4500))


def write_models(folder):
    """Writes the checkpoints. In each text model a token has 1Ki of KV that lasts as long as its request."""
    length, inner = {"max_position_embeddings": 4608}, 2048
    window = {"sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"]}
    window |= {"model_type": "ministral", "architectures": ["MinistralForCausalLM"]}
    write_tiny_quantized(folder / "a", "int4", inner=inner, head_dim=128, **window, **length)
    write_tiny_model(folder / "b", seed=1, inner=inner, head_dim=64, **length)
    one_head = {"hidden_size": 128, "num_attention_heads": 1, "num_key_value_heads": 1}
    save_tiny("granite 4 hybrid", folder / "c", tie_word_embeddings=False, **one_head, **length)

    # Their tables of positions make these two large enough to swap, and cost no time in a step.
    write_embedder(folder / "embedder", max_position_embeddings=57344)
    write_reranker(folder / "reranker", max_position_embeddings=57344)
    save_vision("qwen3-vl", folder / "vision", tie_word_embeddings=False, **length)

    specs = {name: {"model": str(folder / name), "args": ["--step-timeout=3"]} for name in MODELS}
    specs["b"]["quantization"] = "fp8"
    for model, names in ADAPTERS.items():
        for seed, name in enumerate(names):
            write_tiny_adapter(
                folder / name, seed=seed, rank=1 + seed, inner=inner, targets=("up_proj", "down_proj")
            )
        specs[model]["adapters"] = [{"name": name, "model": str(folder / name)} for name in names]
        specs[model]["args"].append("--max-loras=2")
    return specs


def answer(api, model, seed, stream=True):
    if model in ("embedder", "reranker"):
        texts = _texts(seed)
        return (
            embed(api, texts, model=model) if model == "embedder" else rerank(api, "bead", texts, model=model)
        )
    if model == "vision":
        # The requests differ only in their pictures, some of which they share, so that caches are tried.
        pictures = [picture(40, 24, each) for each in (seed % 3, seed)[seed % 2 :]]
        return ask_about(api, pictures, model=model, tokens=24, stream=stream)
    name = _name(model, seed)
    if api_of(model, seed) == "responses":
        return _response(api, name, seed, stream)
    if api_of(model, seed) == "messages":
        return _message(api, name, seed, stream)
    prompt = f"{LONG_PROMPT} {seed}" if seed % 8 == 6 else None
    return ask(api, seed, model=name, tokens=_tokens(seed), stream=stream, prompt=prompt)


def api_of(model, seed):
    if model not in TEXT_MODELS:
        return model
    return "completions" if seed % 2 == 0 else ("chat", "responses", "chat", "messages")[seed // 2 % 4]


def batch_answers(api, cases, seconds):
    """The answer to each of `batch_cases`, from one batch."""
    pooling = cases[0][0] == "embedder"
    bodies = [
        {"model": model, "input": _texts(seed)}
        if pooling
        else {"model": _name(model, seed), "prompt": f"secret {seed}", "max_tokens": _tokens(seed)}
        | _sampling(seed)
        for model, seed in cases
    ]
    batch = submit(api, bodies, "/v1/embeddings" if pooling else "/v1/completions", window=f"{seconds}s")
    output, errors = results(api, ended(api, batch, seconds=seconds + 30, pause=0.25))
    assert not errors, errors
    answers = [line["response"]["body"] for line in output]
    if pooling:
        return [np.array([each["embedding"] for each in body["data"]]) for body in answers]
    return [
        Answer(choice["text"], choice["finish_reason"], usage["prompt_tokens"], usage["completion_tokens"])
        for (choice,), usage in ((body["choices"], body["usage"]) for body in answers)
    ]


def batch_cases(models):
    """A batch has one endpoint: short completions of all the text models, or else embeddings."""
    texts = [(model, seed) for seed in range(0, CASES, 4) for model in models if model in TEXT_MODELS]
    return texts or [("embedder", seed) for seed in range(CASES)]


def _name(model, seed):
    names = [model, *ADAPTERS.get(model, [])]
    return names[seed % len(names)]


def _tokens(seed):
    return 4 + 2 * seed


def _sampling(seed):
    """These are the settings that `ask` uses."""
    return {"seed": seed, "temperature": 1 if seed % 3 else 0, "ignore_eos": True}


def _texts(seed):
    """The larger requests take several steps, so that a fault finds them part of the way through."""
    chance = random.Random(seed)
    return ["".join(chance.choices("abcdefgh ", k=chance.randint(1, 400))) for _ in range(1 + seed)]


def _response(api, model, seed, stream):
    """A stream's deltas must add up to its last event's response, with no event missing or repeated."""
    settings = {"model": model, "input": f"secret {seed}", "max_output_tokens": _tokens(seed)}
    settings |= {"extra_body": _sampling(seed)}
    if stream:
        events = list(api.responses.create(**settings, stream=True))
        assert [event.sequence_number for event in events] == list(range(len(events)))
        response = events[-1].response
        assert response.id == events[0].response.id
        deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
        assert "".join(deltas) == response.output_text
    else:
        response = api.responses.create(**settings)
    return Answer(
        response.output_text, response.status, response.usage.input_tokens, response.usage.output_tokens
    )


def _message(api, model, seed, stream):
    messages = _anthropic(str(api.base_url).removesuffix("/v1/")).messages
    settings = {"model": model, "messages": [{"role": "user", "content": f"secret {seed}"}]}
    settings |= {"max_tokens": _tokens(seed), "extra_body": _sampling(seed)}
    if stream:
        with messages.stream(**settings) as events:
            message = events.get_final_message()
    else:
        message = messages.create(**settings)
    read = message.usage.input_tokens + (message.usage.cache_read_input_tokens or 0)
    text = "".join(block.text for block in message.content)
    return Answer(text, message.stop_reason, read, message.usage.output_tokens)


@functools.cache
def _anthropic(url):
    http = anthropic.DefaultHttpxClient(verify=False)
    return anthropic.Anthropic(base_url=url, api_key="none", max_retries=0, timeout=300, http_client=http)


def same(one, other):
    if isinstance(one, np.ndarray):
        return one.shape == other.shape and np.allclose(one, other, rtol=0, atol=TOLERANCE)
    return one == other


def check_that_answers_differ(api, models, expected):
    """Otherwise an answer from the wrong adapter, to the wrong picture or in the wrong order would pass."""
    for model in ADAPTERS.keys() & models:
        assert len({ask(api, 0, model=name) for name in (model, *ADAPTERS[model])}) == 1 + len(
            ADAPTERS[model]
        )
    if "vision" in models:
        assert len({expected["vision", seed] for seed in range(CASES)}) == CASES
    for model in {"embedder", "reranker"}.intersection(models):
        rows = expected[model, CASES - 1]
        assert np.mean([same(np.array(a), np.array(b)) for a, b in itertools.pairwise(rows)]) < 0.1
