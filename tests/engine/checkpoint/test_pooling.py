"""What the engine learns of a pooling model from its files, and what it refuses."""

import json
import math
import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from hotseat_engine.checkpoint.inspect import inspect
from hotseat_engine.config.sizing import checkpoint_of, model_size
from hotseat_engine.errors import Unservable
from hotseat_engine.models.layout import layout
from tests.engine.hub_checkpoints import tensors
from tests.engine.hub_checkpoints.releases import Release
from tests.engine.references import save_tiny
from tests.engine.worker.inprocess import options_of
from tests.models import write_tiny_model
from tests.pooling_models import HIDDEN, write_embedder, write_json, write_modules, write_reranker
from tests.standins.hub import hub

MEAN = ("Pooling", {"pooling_mode": "mean"})
DENSE = ("Dense", {"in_features": HIDDEN, "out_features": 4, "bias": False})
PAIR = [{"role": "query", "content": "Q"}, {"role": "document", "content": "D"}]
OWN_TEMPLATE = """{% for m in messages if m.role in ("query", "document") %}{{ m.content }}{% endfor %}"""

QWEN3_EMBEDDING = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "torch_dtype": "bfloat16",
    "vocab_size": 151669,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 32768,
    "rope_theta": 1000000,
    "rope_scaling": None,
    "sliding_window": None,
    "tie_word_embeddings": True,
}


def checkpoint(folder, **options):
    return inspect(str(folder), "main", "auto", **options)


def sized(folder, *flags):
    options = options_of(folder, *flags)
    return model_size(checkpoint_of(options), options)


def refusal(work, *arguments, **options):
    with pytest.raises(Unservable) as caught:
        work(*arguments, **options)
    return str(caught.value)


def with_dense(folder):
    write_modules(write_embedder(folder), MEAN, DENSE)
    save_file({"linear.weight": np.ones((4, HIDDEN), np.float32)}, folder / "2_Dense/model.safetensors")
    return folder


def write_qwen3(folder):
    """A chat model with the tokens yes and no, as 257 and 258."""
    save_tiny("qwen3", folder, vocab_size=259)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize(
    ("config", "modes"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, ("cls",)),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}, ("max", "mean")),
        ({"pooling_mode_lasttoken": True}, ("lasttoken",)),
        ({"pooling_mode": "max", "pooling_mode_cls_token": True}, ("max",)),
        ({"pooling_mode": ["mean", "cls"]}, ("mean", "cls")),
        ({}, ("mean",)),
    ],
)
def test_both_spellings_of_the_pooling_are_read(config, modes, tmp_path):
    write_modules(write_embedder(tmp_path), ("Pooling", config))
    pooler = checkpoint(tmp_path).spec.pooler
    assert (pooler.task, pooler.modes, pooler.normalizes) == ("embed", modes, False)


def test_prompts_and_the_case_come_from_the_files(tmp_path):
    write_modules(write_embedder(tmp_path), ("Pooling", {"include_prompt": False}))
    model = {"prompts": {"query": "q: ", "document": None}, "default_prompt_name": "query", "truncate_dim": 8}
    write_json(tmp_path / "config_sentence_transformers.json", model)
    write_json(tmp_path / "sentence_bert_config.json", {"do_lower_case": True})
    text = checkpoint(tmp_path).text
    assert (text.prompts, text.default_prompt) == ({"query": "q: ", "document": ""}, "q: ")
    assert (text.include_prompt, text.lowercase, text.dimensions, text.templated) == (False, True, 8, False)


def test_the_length_is_the_stated_one_and_may_be_raised_as_far_as_the_positions(tmp_path):
    assert sized(write_embedder(tmp_path)).cpu.max_model_len == 512
    write_json(tmp_path / "tokenizer_config.json", {"model_max_length": 300})
    assert sized(tmp_path).cpu.max_model_len == 300
    write_json(tmp_path / "sentence_bert_config.json", {"max_seq_length": 128})
    assert sized(tmp_path).cpu.max_model_len == 128
    assert sized(tmp_path, "--max-model-len", "512").cpu.max_model_len == 512
    assert "more than the 512 tokens" in refusal(sized, tmp_path, "--max-model-len", "513")


def test_robertas_length_leaves_out_the_positions_before_its_first(tmp_path):
    write_embedder(tmp_path, model_type="xlm-roberta", pad_token_id=1, max_position_embeddings=514)
    assert sized(tmp_path).cpu.max_model_len == 512


@pytest.mark.parametrize(
    ("config", "activation"),
    [
        ({}, "sigmoid"),
        ({"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}, "identity"),
        ({"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}}, "tanh"),
    ],
)
def test_a_reranker_gets_a_sigmoid_unless_it_names_another_activation(config, activation, tmp_path):
    pooler = checkpoint(write_reranker(tmp_path, **config)).spec.pooler
    assert (pooler.task, pooler.activation) == ("rerank", activation)


def test_a_pooling_model_is_sized_without_kv_and_for_its_longest_text(tmp_path):
    write_embedder(tmp_path, max_position_embeddings=2**14)
    size, short = sized(tmp_path, "--kv-offloading-size", "1"), sized(tmp_path, "--max-model-len", "4096")
    assert (size.task, size.kv_per_request) == ("embed", 0)
    for footprint in (size.cpu, size.cuda):
        assert (footprint.block_bytes, footprint.host_kv) == (0, 0)
        assert footprint.dozing < footprint.serving == footprint.maximum
    assert size.cuda.activations > short.cuda.activations


@pytest.mark.parametrize(
    ("task", "prefix", "stages"),
    [
        ("embed", "", [("Pooling", {"pooling_mode_lasttoken": True}), ("Normalize", None)]),
        ("rerank", "model.", [("LogitScore", {"true_token_id": 9693, "false_token_id": 2152})]),
    ],
)
def test_qwen3s_published_embedder_and_reranker_are_sized_from_their_headers(task, prefix, stages, tmp_path):
    headers = Release(QWEN3_EMBEDDING, partial(tensors.llama, prefix=prefix, qk_norm=True), {}).save(tmp_path)
    write_modules(tmp_path, *stages)
    try:
        size = sized(tmp_path)
    finally:
        # A copy of the temporary folder would fill the hole.
        (tmp_path / "model.safetensors").unlink()
    parameters = sum(math.prod(shape) for _, shape in headers.values())
    # Both 0.6B models were published with this count.
    assert parameters == 595_776_512
    assert (size.task, size.dtype, size.cuda.max_model_len) == (task, "bfloat16", 32768)
    assert 0 <= size.cuda.weights - 2 * parameters < 2**14
    assert size.cuda.activations < 3 * 2**30


def test_the_first_qwen3_reranker_is_known_by_its_name_and_gets_its_template(tmp_path):
    folder = write_qwen3(tmp_path / "Qwen3-Reranker-0.6B")
    found, chat = checkpoint(folder), checkpoint(folder, runner="generate")
    (logits,) = found.spec.pooler.stages
    assert (found.spec.task, logits.yes, logits.no, chat.spec.task) == ("rerank", 257, 258, "generate")
    # Only two rows of the head are loaded.
    assert layout(chat.spec).size - layout(found.spec).size > 250 * 48 * 4

    def rendered(*messages):
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        return tokenizer.apply_chat_template(messages, chat_template=found.text.template, tokenize=False)

    end = "\n<Query>: Q\n<Document>: D<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    assert rendered(*PAIR).endswith(f"passages that answer the query{end}")
    assert rendered({"role": "system", "content": "I"}, *PAIR).endswith(f"user\n<Instruct>: I{end}")


def test_vllms_overrides_make_a_reranker_which_uses_its_template_only_if_that_takes_pairs(tmp_path):
    folder = write_qwen3(tmp_path / "qwen3-rerankers" / "chat")
    overrides = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["no", "yes"],
        "is_original_qwen3_reranker": True,
    }
    assert checkpoint(folder).spec.task == "generate"
    found = checkpoint(folder, overrides=overrides)
    assert (found.spec.pooler.stages[0].yes, found.text.templated) == (257, False)
    (folder / "chat_template.jinja").write_text(OWN_TEMPLATE)
    assert checkpoint(folder, overrides=overrides).text.templated
    unknown = overrides | {"classifier_from_token": ["nay", "aye"]}
    assert "not two tokens" in refusal(checkpoint, folder, overrides=unknown)


@pytest.mark.parametrize(
    ("stages", "words"),
    [
        ([("SpladePooling", {})], "SpladePooling at place 1"),
        ([("Dense", {})], "Dense at place 1"),
        ([("Pooling", None)], "has no 1_Pooling/config.json"),
        ([("Pooling", {"pooling_mode": "median"})], "'median' - at `$.pooling_mode`"),
        ([MEAN, DENSE], "has no 2_Dense/model.safetensors"),
        ([MEAN, ("Dense", DENSE[1] | {"use_residual": True})], "use_residual"),
        ([MEAN, ("Dense", DENSE[1] | {"activation_function": "torch.nn.Mish"})], "torch.nn.Mish"),
        ([("LogitScore", {"true_token_id": 3})], "has no such logits"),
    ],
)
def test_a_stage_that_the_engine_lacks_is_refused_by_name(stages, words, tmp_path):
    write_embedder(tmp_path)
    (tmp_path / "1_Pooling/config.json").unlink()
    write_modules(tmp_path, *stages)
    assert words in refusal(checkpoint, tmp_path)


def test_a_stage_that_does_not_fit_the_one_before_is_refused(tmp_path):
    write_json(with_dense(tmp_path) / "1_Pooling/config.json", {"pooling_mode": ["cls", "max"]})
    assert "gives 64 numbers to 2_Dense/linear, which takes 32" in refusal(checkpoint, tmp_path)


def test_other_tasks_and_other_layers_are_refused(tmp_path):
    assert "with 3 labels" in refusal(checkpoint, write_reranker(tmp_path / "labels", labels=3))
    tagger = write_reranker(tmp_path / "tagger", architectures=["BertForTokenClassification"])
    assert "pass --runner pooling" in refusal(checkpoint, tagger)
    assert checkpoint(tagger, runner="pooling").spec.task == "embed"
    assert "alibi" in refusal(checkpoint, write_embedder(tmp_path / "jina", position_embedding_type="alibi"))
    save_tiny("granite 4 hybrid", tmp_path / "hybrid")
    assert "cannot embed or rerank" in refusal(checkpoint, tmp_path / "hybrid", runner="pooling")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--runner", "generate"], "can only embed or rerank"),
        (["--enable-lora"], "only for models that generate"),
        (["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 2}'], "no tokens to draft"),
        (["--tensor-parallel-size", "4"], "2 attention heads. Use one of 1, 2."),
    ],
)
def test_flags_that_a_pooling_model_cannot_follow_are_refused(flags, words, tmp_path):
    assert words in refusal(sized, write_embedder(tmp_path), *flags)


def test_a_chat_model_generates_unless_the_runner_says_otherwise(tmp_path):
    write_tiny_model(tmp_path)
    assert (sized(tmp_path).task, sized(tmp_path, "--runner", "pooling").task) == ("generate", "embed")


def test_a_chat_model_generates_if_its_stages_neither_pool_nor_score(tmp_path):
    write_tiny_model(tmp_path)
    write_modules(tmp_path)
    assert sized(tmp_path).task == "generate"


def test_a_decoder_with_a_stage_that_the_engine_lacks_is_told_how_to_generate(tmp_path):
    save_tiny("qwen3", tmp_path)
    write_modules(tmp_path, ("LatentAttention", {}))
    assert "pass --runner generate" in refusal(sized, tmp_path)
    assert sized(tmp_path, "--runner", "generate").task == "generate"


# The hub's client reads its settings once, so this needs a process of its own. Like a front, it has no torch.
DOWNLOAD = """
import json, sys
sys.modules["torch"] = None
from hotseat_engine.checkpoint.inspect import inspect
remote = inspect("org/open", "main", "auto")
local = inspect(str(remote.download(lambda done, total: None)), "main", "auto")
print(json.dumps([local.spec == remote.spec, local.spec.pooler.width(32), local.text.max_length]))
"""


@pytest.mark.long
def test_the_stages_files_are_fetched_from_the_hub(tmp_path):
    write_json(with_dense(tmp_path / "model") / "sentence_bert_config.json", {"max_seq_length": 99})
    with hub(tmp_path / "model") as (endpoint, _):
        environment = os.environ | {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": str(tmp_path / "cache")}
        printed = subprocess.check_output([sys.executable, "-c", DOWNLOAD], env=environment)
    assert json.loads(printed) == [True, 4, 99]
