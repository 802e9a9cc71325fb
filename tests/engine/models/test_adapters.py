"""Our decoder with LoRA adapters, against PEFT."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from hotseat_engine.scheduler.batch import ScheduledChunk
from hotseat_kernels.checks.trials import distance
from hotseat_kernels.cpu.kernels import COMPILED
from tests.engine.adapted import save_adapter, with_adapters
from tests.engine.references import TINY_MODELS, save_tiny
from tests.engine.tiny import GREEDY, on_ranks, prompts, setup_of
from tests.quantized import SCHEMES, compress

(PROMPT,) = prompts(14)
LLAMA = "llama3 rope, wide heads"
# A dense model, one with fused tensors, and one with a vision tower, experts and a prefix to its names.
QUICK = [
    (LLAMA, 1),
    (LLAMA, 2),
    (LLAMA, 4),
    ("phi-3", 2),
    ("qwen3-next", 2),
    ("gemma 4 with experts and eyes", 1),
]
WIDE = [pytest.param(name, 4, marks=pytest.mark.long) for name in TINY_MODELS if name != LLAMA]


def linear_layers(reference):
    """What `all-linear` would take, without the experts, and the layers that PEFT refuses to adapt."""
    refused = ("lm_head", "mamba.out_proj")
    modules = reference.named_modules()
    return [name for name, each in modules if type(each) is torch.nn.Linear and not name.endswith(refused)]


def mixed_logits(setup, folders, kernels=None):
    """On each rank: the logits of a batch with the base model and each adapter, in a prefill and a decode."""

    def run(model):
        model.kernels = kernels or model.kernels
        for slot, adapter in enumerate(stored, start=1):
            model.load_adapter(adapter, slot)
        blocks, logits = 1 + model.decoder.plan.state_blocks, []
        own = [range(1 + slot * blocks, 1 + (slot + 1) * blocks) for slot in range(1 + len(stored))]
        for start, stop in ((0, len(PROMPT) - 1), (len(PROMPT) - 1, len(PROMPT))):
            tokens = PROMPT[start:stop]
            chunks = [
                ScheduledChunk(tokens, start, [first], GREEDY, state=state, adapter=slot)
                for slot, (first, *state) in enumerate(own)
            ]
            logits.append(model.logits(chunks))
        return torch.stack(logits, dim=1)

    with with_adapters(setup, folders) as (fitted, stored):
        return on_ranks(fitted, run)


@torch.inference_mode()
def expected(*references):
    return torch.stack(
        [each(input_ids=torch.tensor([PROMPT]), use_cache=False).logits[0, -2:] for each in references]
    )


@pytest.mark.parametrize(("name", "ranks"), QUICK + WIDE)
def test_two_adapters_and_their_base_in_one_batch_equal_peft(name, ranks, tmp_path):
    base, folders = save_tiny(name, tmp_path / "model"), [tmp_path / "all", tmp_path / "some"]
    every = linear_layers(base)
    whole = save_adapter(base, folders[0], target_modules=every)
    some = save_adapter(base, folders[1], target_modules=every[::3], r=19, use_rslora=True, seed=2)
    truth = expected(base, whole, some)
    assert distance(truth[1:], [truth[0]] * 2) > 0.01
    assert distance(mixed_logits(setup_of(tmp_path / "model", ranks=ranks), folders), [truth] * ranks) < 1e-4


@pytest.mark.parametrize(
    ("name", "ranks", "settings"),
    [
        (
            LLAMA,
            1,
            {
                "rank_pattern": {"k_proj": 2, r"1\.mlp\.up_proj": 7},
                "alpha_pattern": {"^model.layers.0.*": 20},
            },
        ),
        (LLAMA, 1, {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1]}),
        (LLAMA, 4, {"target_modules": ["embed_tokens", "lm_head", "o_proj"]}),
        # Its head is tied to its embedding, which is scaled.
        ("gemma 3", 2, {"target_modules": ["embed_tokens", "lm_head"]}),
    ],
)
def test_patterns_single_layers_and_the_models_ends_equal_peft(name, ranks, settings, tmp_path):
    base = save_tiny(name, tmp_path / "model")
    truth = expected(base, save_adapter(base, tmp_path / "adapter", **settings))
    logits = mixed_logits(setup_of(tmp_path / "model", ranks=ranks), [tmp_path / "adapter"])
    assert distance(logits, [truth] * ranks) < 1e-4


@pytest.mark.parametrize(("kind", "ranks"), [("int4", 2), pytest.param("fp8", 1, marks=pytest.mark.long)])
def test_an_adapter_on_a_quantized_model_equals_peft_on_the_weights_that_the_formats_library_reads(
    kind, ranks, tmp_path
):
    save_tiny("qwen2", tmp_path / "plain", hidden_size=128, intermediate_size=128)
    compress(tmp_path / "plain", tmp_path / "model", SCHEMES[kind], unpacked=tmp_path / "unpacked")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "unpacked", dtype=torch.float32)
    truth = expected(base, save_adapter(base, tmp_path / "adapter"))
    logits = mixed_logits(setup_of(tmp_path / "model", ranks=ranks), [tmp_path / "adapter"])
    assert distance(logits, [truth] * ranks) < 1e-4


def test_an_adapter_in_bfloat16_with_the_names_of_an_older_multimodal_class_runs_on_the_cpus_kernels(
    tmp_path,
):
    base, file = save_tiny(LLAMA, tmp_path / "model"), tmp_path / "adapter" / "adapter_model.safetensors"
    truth = expected(base, save_adapter(base, file.parent))
    older = "base_model.model.language_model."
    save_file(
        {name.replace("base_model.model.", older): x.bfloat16() for name, x in load_file(file).items()}, file
    )
    logits = mixed_logits(setup_of(tmp_path / "model", "bfloat16"), [file.parent], COMPILED)
    assert distance(logits, [truth]) < 0.08 < 0.3 < distance(truth[:1], truth[1:])
