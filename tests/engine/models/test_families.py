"""Families against transformers, in the forms of their checkpoints that `test_decoder.py` leaves out."""

import functools
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer

from hotseat_engine.checkpoint.inspect import inspect
from hotseat_engine.errors import Unservable
from hotseat_engine.ipc.messages import Resize
from hotseat_engine.models.feed_forward.router import Router
from hotseat_engine.models.layers.builder import Builder
from hotseat_engine.scheduler.batch import ScheduledChunk
from hotseat_kernels.checks.trials import distance
from hotseat_kernels.cpu.kernels import COMPILED
from hotseat_kernels.reference.kernels import REFERENCE
from tests.engine.models.test_decoder import PROMPT, logits_at_cuts, reference_at_cuts
from tests.engine.references import save_tiny
from tests.engine.tiny import GREEDY, on_ranks, setup_of
from tests.engine.worker.inprocess import worker_of
from tests.models import write_tokenizer
from tests.quantized import LAYERS, compress, scheme

WITH_EXPERTS = ["qwen3.5 moe", "mixtral", "glm4 moe", "gpt-oss"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp("model")
        return folder, save_tiny(name, folder)

    return save


@torch.inference_mode()
def error(folder, reference, work=logits_at_cuts, **options):
    expected = reference_at_cuts(reference)
    results = on_ranks(setup_of(folder, **options), work)
    return distance(results, [expected] * len(results))


def edit_config(folder, edit):
    file = folder / "config.json"
    file.write_text(json.dumps(edit(json.loads(file.read_text()))))


@pytest.mark.parametrize("ranks", [pytest.param(2, marks=pytest.mark.long), 4])
@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_logits_equal_transformers_with_whole_experts_on_each_rank(name, ranks, saved):
    assert error(*saved(name), ranks=ranks, experts=True) < 1e-4


@pytest.mark.parametrize("name", ["qwen3.5 moe", "mixtral", "glm4 moe"])
def test_experts_may_be_stored_apart_or_stacked(name, saved, tmp_path):
    folder, reference = saved(name)
    reference.save_pretrained(tmp_path, save_original_format=False)
    write_tokenizer(tmp_path)
    assert {setup_of(each).spec.naming.experts for each in (folder, tmp_path)} == {"apart", "joined"}
    assert error(tmp_path, reference, ranks=2) < 1e-4


def test_gpt_oss_follows_the_swiglu_of_its_config(tmp_path):
    assert error(tmp_path, save_tiny("gpt-oss", tmp_path, swiglu_alpha=1.2, swiglu_limit=0.5)) < 1e-4


def test_gemma_4s_experts_may_be_stored_apart_as_its_quantized_releases_do(tmp_path):
    reference, file = save_tiny("gemma 4 with experts and eyes", tmp_path), tmp_path / "model.safetensors"
    tensors = load_file(file)
    for name in [name for name in tensors if name.endswith(".experts.down_proj")]:
        block = name.removesuffix("down_proj")
        gate, up = tensors.pop(f"{block}gate_up_proj").chunk(2, dim=1)
        for part, stack in {"gate": gate, "up": up, "down": tensors.pop(name)}.items():
            tensors |= {f"{block}{i}.{part}_proj.weight": matrix.clone() for i, matrix in enumerate(stack)}
    save_file(tensors, file)
    assert setup_of(tmp_path).spec.naming.experts == "apart"
    assert error(tmp_path, reference, ranks=2) < 1e-4


@pytest.mark.parametrize("name", ["qwen3.5 moe", "mixtral", "glm4 moe"])
def test_an_int4_checkpoint_equals_transformers_on_the_weights_that_its_library_reads_back(name, tmp_path):
    plain, packed, unpacked = (tmp_path / each for each in ("plain", "packed", "unpacked"))
    family = type(save_tiny(name, plain, moe_intermediate_size=32, shared_expert_intermediate_size=32))
    # As in Qwen3.5's releases, DeltaNet's two narrow projections stay as they are.
    schemes = {r".*in_proj_[ab]$": None, LAYERS: scheme("W4A16_ASYM", group_size=16)}
    compress(plain, packed, schemes, unpacked=unpacked)
    assert error(packed, family.from_pretrained(unpacked), ranks=2) < 1e-4


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5 moe"])
def test_qwen3_5s_text_model_is_served_from_either_checkpoint(name, tmp_path):
    reference = save_tiny(name, tmp_path / "whole")
    text = reference.config.text_config.model_type
    edit_config(tmp_path / "whole", lambda config: config["text_config"])
    assert inspect(str(tmp_path / "whole"), "main", "auto").architecture == text
    assert error(tmp_path / "whole", reference) < 1e-4

    alone = save_tiny(name, tmp_path / "alone", vision_config=None)
    assert inspect(str(tmp_path / "alone"), "main", "auto").architecture == text
    assert error(tmp_path / "alone", alone, ranks=2) < 1e-4


def test_glm_may_lack_groups_norms_and_dense_layers(tmp_path):
    plain = dict.fromkeys(("use_qk_norm", "norm_topk_prob", "attention_bias"), False)
    reference = save_tiny("glm4 moe", tmp_path, n_group=1, topk_group=1, first_k_dense_replace=0, **plain)
    assert error(tmp_path, reference, ranks=2) < 1e-4


def test_gpt_oss_equals_transformers_through_the_kernels_compiled_for_the_cpu(saved):
    def work(model):
        model.kernels = COMPILED
        return logits_at_cuts(model)

    assert error(*saved("gpt-oss"), work) < 1e-4


def glm_router(folder, weight, correction):
    spec = setup_of(folder, "bfloat16").spec
    dtypes = {each.name: each.dtype for each in spec.weights()}
    tensors = {"layers.1.float_router": weight, "layers.1.router_correction": correction}
    assert {dtypes[name] for name in tensors} == {"float32"}
    return Router(spec.layers[1].experts, Builder(spec, tensors, {}, None).for_layer(1))


@torch.inference_mode()
def test_a_16_bit_glm_routes_in_float32_as_transformers_does(saved):
    folder, reference = saved("glm4 moe")
    gate, x = reference.model.layers[1].mlp.gate, torch.randn(500, 48).bfloat16()
    choices = glm_router(folder, gate.weight, gate.e_score_correction_bias)(x, REFERENCE)
    chosen, shares = choices.experts.long(), choices.shares
    _, their_shares, their_choice = gate(x)
    ours, theirs = (
        torch.zeros(500, 12).scatter(1, *each) for each in ((chosen, shares), (their_choice, their_shares))
    )
    torch.testing.assert_close(ours, theirs)


@torch.no_grad()
def save_with_mtp(name, folder):
    """Returns the model and transformers' prediction layer, whose tensors get their published names."""
    target = save_tiny(name, folder)
    decoder = target.get_decoder()
    # In both families, the second layer is of the prediction layer's kind.
    layer = MtpLayer(decoder.config, type(decoder.layers[1]), type(decoder.norm), 1).eval()
    parts = ("enorm", "hnorm", "eh_proj", "post_norm", "mtp_block")
    stored = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm", "mtp.layers.0"]
    if name == "glm4 moe":
        stored = [f"model.layers.2{end}" for end in (".enorm", ".hnorm", ".eh_proj", ".shared_head.norm", "")]
    names = dict(zip(parts, stored, strict=True))
    tensors = load_file(folder / "model.safetensors")
    for key, tensor in layer.state_dict().items():
        part, _, rest = key.partition(".")
        tensors[f"{names[part]}.{rest}"] = tensor.normal_(*((0.0, 0.2) if tensor.dim() > 1 else (0.5, 0.5)))
    save_file(tensors, folder / "model.safetensors")
    return target, layer


@pytest.mark.parametrize(("name", "ranks"), [("qwen3.5", 1), ("qwen3.5 moe", 4), ("glm4 moe", 2)])
@torch.inference_mode()
def test_mtp_equals_transformers_prediction_layer(name, ranks, tmp_path):
    target, layer = save_with_mtp(name, tmp_path)
    decoder, tokens, positions = target.get_decoder(), torch.tensor([PROMPT[:41]]), torch.arange(40)[None]
    states = decoder(tokens[:, :-1], use_cache=False).last_hidden_state
    rotation = decoder.rotary_emb(states, positions if name == "glm4 moe" else positions.expand(3, 1, -1))
    causal = torch.full((1, 1, 40, 40), -torch.inf).triu(1)
    hidden = layer(decoder.embed_tokens(tokens[:, 1:]), states, rotation, causal, positions, None)

    def draft(model):
        state = list(range(4, 4 + model.decoder.plan.state_blocks))
        model.logits([ScheduledChunk(PROMPT[:40], 0, [3, 1, 2], GREEDY, state=state)])
        return model.draft([ScheduledChunk(PROMPT[1:41], 0, [3, 1, 2], GREEDY)], model.states(0))[0]

    results = on_ranks(setup_of(tmp_path, ranks=ranks, draft_tokens=2, mtp=True), draft)
    assert distance(results, [target.lm_head(hidden[:, -1])] * ranks) < 1e-4


@pytest.mark.parametrize(("name", "method"), [("qwen3.5", "qwen3_5_mtp"), ("glm4 moe", "glm4_moe_mtp")])
def test_a_worker_gives_the_same_tokens_with_mtp_as_without(name, method, tmp_path):
    save_with_mtp(name, tmp_path)
    answers, config = [], json.dumps({"method": method, "num_speculative_tokens": 2})
    for flags in ([], [f"--speculative-config={config}"]):
        with worker_of(tmp_path, *flags) as worker:
            orders = [worker.order(PROMPT[:length], 12) for length in (3, 20)]
            answers.append([[token.token for token in answer] for answer in worker.answers(orders)])
    assert answers[0] == answers[1]
    assert any(verdict.drafted == 2 for verdict in worker.verdicts)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("gpt-oss", {"swiglu_limit": 0.0}, "swiglu_limit 0.0, and both must be positive"),
        ("qwen3.5", {"output_gate_type": "sigmoid"}, "output_gate_type is sigmoid"),
        ("glm4 moe", {"n_group": 5}, "cannot choose 2 of 5 groups of 12 experts"),
        ("glm4 moe", {"num_experts_per_tok": 7}, "2 of 4 groups hold fewer than 7 experts"),
    ],
)
def test_a_setting_that_the_engine_cannot_follow_is_refused_by_name(name, changes, words, tmp_path):
    save_tiny(name, tmp_path)
    edit_config(tmp_path, lambda config: config.get("text_config", config) | changes)
    with pytest.raises(Unservable, match=words):
        inspect(str(tmp_path), "main", "auto")


def test_a_glm_whose_prediction_layer_was_left_out_says_so(saved):
    with pytest.raises(Unservable, match="no layer for multi-token prediction"):
        inspect(str(saved("glm4 moe")[0]), "main", "auto", mtp=True)


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_a_worker_that_sleeps_gives_the_greedy_tokens_of_transformers(name, saved):
    """Unlike the decoder alone, a worker frees the KV that has left a window, and shares prefixes."""
    folder, reference = saved(name)
    with worker_of(folder, "--max-num-batched-tokens=32", "--max-num-seqs=4") as worker:

        def sleep_at_times():
            if worker.steps % 5 == 0:
                worker.send(Resize(worker.footprint.overhead))
                worker.send(Resize(worker.footprint.maximum))

        starts = [PROMPT[:length] for length in (100, 70, 3)]
        answers = worker.answers([worker.order(start, 10) for start in starts], sleep_at_times)
    for start, answer in zip(starts, answers, strict=True):
        ours = [token.token for token in answer]
        with torch.inference_mode():
            logits = reference(torch.tensor([start + ours[:-1]]), use_cache=False).logits
        assert ours == logits[0, -10:].argmax(dim=1).tolist()
