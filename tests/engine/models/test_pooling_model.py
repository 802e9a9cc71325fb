"""Embedders and rerankers against transformers, on tiny random checkpoints that it writes."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM, AutoModelForSequenceClassification

from hotseat_engine.checkpoint.inspect import inspect
from hotseat_engine.models.footprint import MiB, estimate
from hotseat_engine.models.stack import packed
from hotseat_kernels.cpu.kernels import BY_DTYPE
from tests.engine.models.test_footprint import Allocations
from tests.engine.pooled import pooled
from tests.engine.references import SIZES, TINY_MODELS, save_tiny
from tests.models import write_tokenizer
from tests.pooling_models import write_json, write_modules

ENCODERS = {
    "bert": {},
    "roberta": {"type_vocab_size": 1, "hidden_act": "gelu_new"},
    "xlm-roberta": {"type_vocab_size": 1},
    "camembert": {"hidden_act": "relu"},
    "mpnet": {},
    "distilbert": {"hidden_dim": 80},
    "modernbert": {"num_hidden_layers": 4, "local_attention": 16, "classifier_pooling": "mean"},
    "modernbert with biases": dict.fromkeys(
        ("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), True
    ),
}
# The longest has every distance that MPNet tells apart. Token 1 is RoBERTa's padding.
TEXTS = [[(7 * i * i + length) % 250 + 2 for i in range(length)] for length in (5, 140, 1, 33)] + [[9, 1, 8]]
LAST = ("Pooling", {"embedding_dimension": 48, "pooling_mode": "lasttoken"})


def long(*cases):
    return [pytest.param(case, marks=pytest.mark.long) for case in cases]


def save(auto, kind, fields, folder):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind.split()[0], **copy.deepcopy(SIZES | {"pad_token_id": 1} | fields))
    model = auto.from_config(config, attn_implementation="eager").eval()
    for tensor in model.parameters():
        tensor.data.normal_(*((0.0, 0.2) if tensor.dim() > 1 else (0.5, 0.5)))
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return model


def served(folder, types=None, unpooled=0, **options):
    return pooled(inspect(str(folder), "main", "auto", **options), TEXTS, types, unpooled)


@torch.no_grad()
def states_of(model):
    return [model.base_model(torch.tensor([text])).last_hidden_state[0] for text in TEXTS]


def assert_equal(rows, expected):
    torch.testing.assert_close(rows, torch.stack(expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ENCODERS)
def test_a_bare_encoder_gives_the_mean_of_its_states_on_any_number_of_ranks(kind, tmp_path):
    expected = [states.mean(0) for states in states_of(save(AutoModel, kind, ENCODERS[kind], tmp_path))]
    for ranks in (1, 4):
        assert_equal(served(tmp_path, ranks=ranks), expected)


@pytest.mark.parametrize("kind", ENCODERS)
@torch.no_grad()
def test_a_cross_encoder_gives_its_classifiers_logit(kind, tmp_path):
    model = save(AutoModelForSequenceClassification, kind, ENCODERS[kind] | {"num_labels": 1}, tmp_path)
    types = [[int(i > len(text) // 3) for i in range(len(text))] for text in TEXTS]
    typed = getattr(model.config, "type_vocab_size", 0) > 1
    expected = [
        model(torch.tensor([text]), **{"token_type_ids": torch.tensor([own])} if typed else {}).logits[0]
        for text, own in zip(TEXTS, types, strict=True)
    ]
    assert_equal(served(tmp_path, types, ranks=2), expected)


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta", "distilbert", "modernbert"])
def test_a_pretrained_encoder_embeds_without_its_head_and_under_old_names(kind, tmp_path):
    model = save(AutoModelForMaskedLM, kind, ENCODERS[kind], tmp_path)
    tensors = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
        if kind == "bert"
        else name: tensor
        for name, tensor in load_file(tmp_path / "model.safetensors").items()
    }
    tensors[f"{model.base_model_prefix}.embeddings.position_ids"] = torch.arange(8)
    save_file(tensors, tmp_path / "model.safetensors")
    assert_equal(served(tmp_path), [states.mean(0) for states in states_of(model)])


def test_modes_are_joined_in_their_order_and_leave_the_prompt_out(tmp_path):
    model = save(AutoModel, "bert", {}, tmp_path)
    modes = ["lasttoken", "max", "cls", "mean", "weightedmean", "mean_sqrt_len_tokens"]
    write_modules(tmp_path, ("Pooling", {"embedding_dimension": 48, "pooling_mode": modes}))
    expected = []
    for states in states_of(model):
        skipped = min(2, len(states) - 1)
        x, weights = states[skipped:], torch.arange(skipped + 1.0, len(states) + 1)
        means = [x.mean(0), weights @ x / weights.sum(), x.sum(0) / len(x) ** 0.5]
        expected.append(torch.cat([x[-1], x.amax(0), x[0], *means]))
    assert_equal(served(tmp_path, unpooled=2), expected)


def test_a_gemma_that_attends_both_ways_passes_two_dense_stages(tmp_path):
    """This is EmbeddingGemma's layout. The two stages' files use the same names."""
    kind, fields = TINY_MODELS["gemma 3"]
    model = save(AutoModel, kind, fields | {"use_bidirectional_attention": True}, tmp_path)
    first, second = torch.nn.Linear(48, 20), torch.nn.Linear(20, 7, bias=False)
    identity = {"bias": False, "activation_function": "torch.nn.modules.linear.Identity"}
    write_modules(
        tmp_path,
        ("Pooling", {"word_embedding_dimension": 48, "pooling_mode_mean_tokens": True}),
        ("Dense", {"in_features": 48, "out_features": 20}),
        ("Dense", {"in_features": 20, "out_features": 7} | identity),
        ("Normalize", None),
    )
    for folder, linear in (("2_Dense", first), ("3_Dense", second)):
        save_file(linear.state_dict(prefix="linear."), tmp_path / folder / "model.safetensors")
    rows = [second(first(states.mean(0)).tanh()).detach() for states in states_of(model)]
    assert_equal(served(tmp_path, ranks=2), [row / row.norm() for row in rows])


def test_qwen3_saved_without_its_head_embeds_by_its_last_token(tmp_path, monkeypatch):
    """This is Qwen3-Embedding's layout. Its config names the class that generates all the same."""
    monkeypatch.setattr(packed, "FEED_TOKENS", 50)
    model = save(AutoModel, *TINY_MODELS["qwen3"], tmp_path)
    write_json(tmp_path / "config.json", model.config.to_dict() | {"architectures": ["Qwen3ForCausalLM"]})
    write_modules(tmp_path, LAST, ("Normalize", None))
    for ranks in (1, 4):
        assert_equal(served(tmp_path, ranks=ranks), [x[-1] / x[-1].norm() for x in states_of(model)])


@pytest.mark.parametrize("name", ["qwen3", "linear rope, tied head", *long("granite", "gemma 2")])
@torch.no_grad()
def test_a_decoder_reranks_by_its_logit_for_yes_less_that_for_no(name, tmp_path):
    model = save_tiny(name, tmp_path)
    write_modules(tmp_path, ("LogitScore", {"true_token_id": 200, "false_token_id": 30}))
    logits = [model(torch.tensor([text])).logits[0, -1] for text in TEXTS]
    assert_equal(served(tmp_path, ranks=2), [row[200:201] - row[30] for row in logits])


@torch.no_grad()
def test_a_decoder_with_a_classifier_reranks_by_its_last_token(tmp_path):
    kind, fields = TINY_MODELS["qwen3"]
    model = save(AutoModelForSequenceClassification, kind, fields | {"num_labels": 1}, tmp_path)
    assert_equal(served(tmp_path, ranks=2), [model(torch.tensor([text])).logits[0] for text in TEXTS])


@pytest.mark.parametrize("name", ["mistral", *long("qwen2", "qwen3 moe", "qwen3-vl", "gpt-oss")])
def test_a_chat_model_embeds_under_the_pooling_runner(name, tmp_path):
    expected = [x[-1] / x[-1].norm() for x in states_of(save_tiny(name, tmp_path))]
    assert_equal(served(tmp_path, runner="pooling"), expected)


def test_a_decoder_that_is_not_causal_attends_both_ways(tmp_path):
    expected = [x[-1] / x[-1].norm() for x in states_of(save_tiny("qwen2", tmp_path, is_causal=False))]
    assert_equal(served(tmp_path, runner="pooling"), expected)


def test_an_encoder_in_bfloat16_or_quantized_as_it_loads_stays_near(tmp_path):
    save(AutoModel, "bert", {}, tmp_path)
    exact = served(tmp_path)
    for dtype, quantization in (("bfloat16", None), ("float32", "fp8")):
        rows = pooled(inspect(str(tmp_path), "main", dtype, quantization=quantization), TEXTS)
        assert not torch.equal(rows, exact)
        assert torch.cosine_similarity(rows, exact).min() > 0.99


def save_any(kind, folder):
    save(AutoModel, *((kind, ENCODERS[kind]) if kind in ENCODERS else TINY_MODELS[kind]), folder)
    write_modules(folder, ("Pooling", {"pooling_mode": ["mean", "max"]}))


@pytest.mark.long
@pytest.mark.parametrize("kind", ["mpnet", "modernbert", "qwen3", "gemma 2", "gpt-oss"])
def test_the_cpus_own_kernels_give_the_same_rows(kind, tmp_path):
    save_any(kind, tmp_path)
    checkpoint = inspect(str(tmp_path), "main", "float32")
    assert_equal(pooled(checkpoint, TEXTS, kernels=BY_DTYPE["float32"]), list(pooled(checkpoint, TEXTS)))


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("kind", ["bert", "modernbert", "qwen3"])
def test_a_step_needs_no_more_memory_than_is_booked_for_its_tokens(kind, dtype, tmp_path):
    save_any(kind, tmp_path)
    checkpoint, allocations = inspect(str(tmp_path), "main", dtype), Allocations()
    pooled(checkpoint, [[5] * 1024], during=allocations)
    booked = estimate(checkpoint.spec, "cuda", max_model_len=1024, max_num_seqs=1, max_batch_tokens=64)
    # The rest of the booking is for what does not grow with the model, such as cuBLAS's workspace.
    assert (booked.activations - 128 * MiB) / 4 < allocations.peak < booked.activations - 128 * MiB
