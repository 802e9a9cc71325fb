"""Our decoder against transformers' own model code."""

import functools
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from hotseat_engine.scheduler.batch import ScheduledChunk
from hotseat_engine.worker.runner import Runner
from hotseat_kernels.checks.trials import distance
from hotseat_kernels.cpu.kernels import COMPILED
from tests.engine.references import TINY_MODELS, save_tiny
from tests.engine.tiny import GREEDY, generate, on_ranks, prompts, setup_of
from tests.models import GRANITE_350M

(PROMPT,) = prompts(190)
# A long chunk, a short one, and two decodes.
CUTS = [0, 150, 188, 189, 190]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp("model")
        reference = save_tiny(name, folder, max_shard_size="40KB")
        assert len(list(folder.glob("*.safetensors"))) > 2
        return folder, reference_at_cuts(reference)

    return save


@torch.inference_mode()
def reference_at_cuts(reference):
    """Returns transformers' logits for the last token of each chunk."""
    return reference(torch.tensor([PROMPT]), use_cache=False).logits[0, [cut - 1 for cut in CUTS[1:]]]


def logits_at_cuts(model):
    table, state = list(range(12, 0, -1)), list(range(12 + model.decoder.plan.state_blocks, 12, -1))
    chunks = [ScheduledChunk(PROMPT[a:b], a, table, GREEDY, state=state) for a, b in pairwise(CUTS)]
    return torch.cat([model.logits([chunk]) for chunk in chunks])


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("name", TINY_MODELS)
def test_logits_of_a_tiny_model_equal_transformers_on_every_rank(name, ranks, saved):
    folder, expected = saved(name)
    first, *others = on_ranks(setup_of(folder, ranks=ranks), logits_at_cuts)
    assert distance([first], [expected]) < 1e-4
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize(
    "name", ["granite moe", "qwen3 moe", "qwen3-vl moe", "qwen3-next", "gemma 4 with experts and eyes"]
)
def test_logits_equal_transformers_with_whole_experts_on_each_rank(name, saved):
    folder, expected = saved(name)
    assert distance(on_ranks(setup_of(folder, ranks=4, experts=True), logits_at_cuts), [expected] * 4) < 1e-4


@pytest.mark.parametrize("experts", [False, True], ids=["sliced", "whole"])
def test_experts_may_be_stored_transposed_as_qwen3_vl_publishes_them(experts, saved, tmp_path):
    folder, expected = saved("qwen3-vl moe")
    for file in shutil.copytree(folder, tmp_path / "model").glob("*.safetensors"):
        tensors = load_file(folder / file.name)
        save_file(
            {name: x.mT.contiguous() if ".experts." in name else x for name, x in tensors.items()}, file
        )
    setup = setup_of(tmp_path / "model", ranks=2, experts=experts)
    assert setup.spec.naming.experts == "transposed"
    assert distance(on_ranks(setup, logits_at_cuts), [expected] * 2) < 1e-4


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [
        ("granite", "bfloat16", 0.05),
        ("granite", "float16", 0.01),
        ("gemma 3", "bfloat16", 0.05),
        ("qwen3-next", "float16", 0.01),
    ],
)
def test_weights_are_converted_to_the_asked_type(name, dtype, tolerance, saved):
    folder, expected = saved(name)
    (logits,) = on_ranks(setup_of(folder, dtype), logits_at_cuts)
    assert logits.dtype == getattr(torch, dtype)
    assert distance([logits], [expected]) < tolerance


@pytest.mark.parametrize("name", ["qwen3-next", "gemma 4 with experts and eyes"])
def test_logits_equal_transformers_through_the_kernels_compiled_for_the_cpu(name, saved):
    def work(model):
        model.kernels = COMPILED
        return logits_at_cuts(model)

    folder, expected = saved(name)
    assert distance(on_ranks(setup_of(folder), work), [expected]) < 1e-4


def download(name):
    wanted = ["*.json", "*.safetensors", "*.txt", "*.jinja"]
    try:
        folder = snapshot_download(name, allow_patterns=wanted, local_files_only=True)
        if all((Path(folder) / file).exists() for file in ("model.safetensors", "tokenizer.json")):
            return folder
    except LocalEntryNotFoundError:
        pass
    return snapshot_download(name, allow_patterns=wanted)


@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        pytest.param("HuggingFaceTB/SmolLM2-360M-Instruct", marks=pytest.mark.long),
        pytest.param(GRANITE_350M, marks=pytest.mark.long),
    ],
)
def test_greedy_tokens_of_a_real_model_equal_transformers_in_float32(name):
    folder = download(name)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    question = [{"role": "user", "content": "Why is the sky blue?"}]
    texts = [
        "def fibonacci(n):",
        tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True),
    ]
    starts = [tokenizer.encode(text, add_special_tokens=False) for text in [*texts, "Once upon a time, " * 4]]
    continuations = generate(Runner(setup_of(folder)), starts, 16, chunk=13)

    # If each token is the best after those before it, the whole is what greedy decoding gives.
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for start, ours in zip(starts, continuations, strict=True):
        with torch.inference_mode():
            logits = reference(torch.tensor([start + ours[:-1]]), use_cache=False, logits_to_keep=16).logits
        assert ours == logits[0].argmax(dim=1).tolist()
