"""The list of adapters: what it refuses, and how the slots and the store follow it."""

import asyncio
import gc
import json
import math
import os
import shutil

import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.numpy import load_file

from hotseat_engine.config.adapter_sizing import with_adapters
from hotseat_engine.config.command_line import UsageError, parse
from hotseat_engine.config.sizing import checkpoint_of, model_size
from hotseat_engine.contract import Adapter, Adapters, AdapterState
from hotseat_engine.front.adapters import packing, registry
from hotseat_shared.backoff import Backoff
from tests.adapters import write_tiny_adapter
from tests.engine.adapted import listing
from tests.engine.tiny import setup_of
from tests.engine.worker.inprocess import options_of

Q = "base_model.model.model.layers.1.self_attn.q_proj"
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def setup(tiny_model):
    return replace(setup_of(tiny_model), largest_grant=2**26)


def with_tensor(name, shape=(4, 32), value=0.0):
    return {"change": lambda tensors: tensors.update({name: np.full(shape, value, np.float32)})}


def with_resized_head(tensors):
    for name, shape in (("base_layer", (260, 32)), ("lora_A", (4, 32)), ("lora_B", (260, 4))):
        tensors[f"base_model.model.lm_head.{name}.weight"] = np.zeros(shape, np.float32)


async def problem_of(setup, bad, *flags):
    """Returns the bad adapter's problem, after checking that a good adapter has loaded beside it."""
    async with listing(setup, *flags) as made:
        failed, good = await made.set(bad=bad, good=write_tiny_adapter(bad.parent / "good"))
        assert [report.state for report in made.registry.reports] == [AdapterState.FAILED, AdapterState.READY]
        assert good.stored and failed.problem.message.startswith("adapter bad: ")
        return failed.problem


@pytest.mark.parametrize(
    "setting",
    [
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"bias": "lora_only"},
        {"lora_bias": True},
        {"target_parameters": ["mlp.experts.down_proj"]},
        {"trainable_token_indices": [3]},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"alora_invocation_tokens": [5]},
        {"init_lora_weights": "pissa_niter_4"},
        {"init_lora_weights": "loftq"},
        {"peft_type": "IA3"},
        {"use_qalora": True},
        {"arrow_config": {"top_k": 3}},
    ],
    ids=str,
)
async def test_a_feature_that_is_lacking_is_refused_by_its_name(setting, setup, tmp_path):
    problem = await problem_of(setup, write_tiny_adapter(tmp_path / "bad", **setting))
    assert problem.reason == "UnsupportedAdapter"
    assert f"sets {next(iter(setting))}" in problem.message


@pytest.mark.parametrize(
    ("settings", "reason", "words"),
    [
        ({"inner": 48}, "InvalidAdapter", "made for this model"),
        ({"r": 8}, "InvalidAdapter", "the rank in adapter_config.json need (8, 64)"),
        ({"r": 0}, "InvalidAdapter", "$.r"),
        ({"alpha_pattern": {"(": 3}}, "InvalidAdapter", "not a regular expression"),
        ({"targets": ()}, "InvalidAdapter", "no LoRA tensors"),
        ({"change": lambda tensors: tensors.pop(f"{Q}.lora_B.weight")}, "InvalidAdapter", "lacks lora_B"),
        (
            with_tensor(f"{Q}.lora_A.weight", value=math.nan),
            "InvalidAdapter",
            "q_proj.lora_A.weight holds NaN",
        ),
        (with_tensor(f"{Q.replace('.1.', '.2.')}.lora_A.weight"), "InvalidAdapter", "no linear layer for"),
        (with_tensor(f"{Q}.lora_magnitude_vector"), "UnsupportedAdapter", "lora_magnitude_vector"),
        (with_tensor("model.layers.0.mlp.experts.3.up_proj.lora_A.weight"), "UnsupportedAdapter", "experts"),
        (with_tensor("base_model.model.lm_head.weight", (257, 32)), "UnsupportedAdapter", "differs from"),
        (with_tensor("model.embed_tokens.weight", (260, 32)), "UnsupportedAdapter", "resized embedding"),
        ({"change": with_resized_head}, "UnsupportedAdapter", "has 260 tokens and the model has 257"),
        ({"rank": 9}, "AdapterTooLarge", "rank is 9, and --max-lora-rank is 8"),
    ],
)
async def test_an_adapter_that_does_not_fit_fails_alone_and_says_why(
    settings, reason, words, setup, tmp_path
):
    problem = await problem_of(setup, write_tiny_adapter(tmp_path / "bad", **settings), "--max-lora-rank=8")
    assert (problem.reason, words in problem.message) == (reason, True), problem


@pytest.mark.parametrize(
    ("damage", "reason", "words"),
    [
        (shutil.rmtree, "AdapterNotFound", "does not exist"),
        (lambda folder: os.truncate(folder / WEIGHTS, 9000), "InvalidAdapter", "cut off"),
        (
            lambda folder: (folder / WEIGHTS).rename(folder / "adapter_model.bin"),
            "UnsupportedAdapter",
            ".bin",
        ),
        (
            lambda folder: (folder / "adapter_config.json").unlink(),
            "InvalidAdapter",
            "no adapter_config.json",
        ),
        (lambda folder: (folder / "adapter_config.json").write_text("{"), "InvalidAdapter", "is not JSON"),
    ],
)
async def test_an_adapter_with_damaged_files_fails_alone_and_says_why(damage, reason, words, setup, tmp_path):
    damage(write_tiny_adapter(tmp_path / "bad"))
    problem = await problem_of(setup, tmp_path / "bad")
    assert (problem.reason, words in problem.message) == (reason, True), problem


async def test_a_failed_adapter_loads_once_its_folder_has_appeared(setup, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_RETRY_BACKOFF", Backoff(first=0.01, longest=0.01))
    async with listing(setup) as made:
        (late,) = await made.set(late=tmp_path / "late")
        assert late.problem and not made.refits
        write_tiny_adapter(tmp_path / "new").rename(tmp_path / "late")
        await made.until(lambda: late.state == AdapterState.READY)
        assert late.problem is None


@pytest.mark.parametrize(("moment", "rank"), [("_TensorFile", 8), ("_converted", 4)])
async def test_an_adapter_that_is_saved_again_while_it_is_read_is_never_a_mix_of_the_two(
    moment, rank, setup, tmp_path, monkeypatch
):
    def save_again(*arguments):
        monkeypatch.setattr(packing, moment, real)
        for file in write_tiny_adapter(tmp_path / "next", seed=2, rank=rank).iterdir():
            file.rename(tmp_path / "a" / file.name)
        return real(*arguments)

    real = getattr(packing, moment)
    monkeypatch.setattr(packing, moment, save_again)
    async with listing(setup) as made:
        (entry,) = await made.set(a=write_tiny_adapter(tmp_path / "a"))
        assert entry.problem.transient and "changed while it was read" in entry.problem.message


async def test_the_digest_follows_what_an_adapter_computes_and_not_its_files_or_the_ranks(
    setup, tiny_model, tmp_path
):
    first, saved_again = (write_tiny_adapter(tmp_path / name) for name in ("first", "again"))
    config = json.loads((saved_again / "adapter_config.json").read_text()) | {
        "lora_dropout": 0.1,
        "bias": None,
        "lora_ga_config": {"direction": "ArB2r"},
        "a_later_setting": 3,
    }
    (saved_again / "adapter_config.json").write_text(
        json.dumps(config, indent=1), "utf-8-sig", newline="\r\n"
    )
    others = (
        write_tiny_adapter(tmp_path / "seed", seed=2),
        write_tiny_adapter(tmp_path / "alpha", lora_alpha=5),
    )
    async with (
        listing(setup) as one,
        listing(replace(setup_of(tiny_model, ranks=2), largest_grant=2**26)) as two,
    ):
        entries = await one.set(a=first, b=others[0], c=others[1]) + await two.set(a=saved_again)
        digests = [entry.stored.digest for entry in entries]
    assert len(set(digests)) == 3 and digests[0] == digests[3]


async def test_slots_come_with_the_first_adapter_and_change_only_for_one_that_outgrows_them(setup, tmp_path):
    small, partial, large = (
        write_tiny_adapter(tmp_path / "small"),
        write_tiny_adapter(tmp_path / "partial", rank=2, targets=["q_proj"]),
        write_tiny_adapter(tmp_path / "large", rank=32),
    )
    async with listing(setup) as made:
        await made.set()
        assert made.setup == setup
        (first,) = await made.set(a=partial)
        assert (made.setup.slots.count, made.setup.slots.rank, made.refits) == (8, 2, 1)
        assert (await made.set(a=partial, b=large))[0] is first
        await made.set(**{f"n{index}": small for index in range(20)})
        assert (made.setup.slots.count, made.setup.slots.rank, made.refits) == (8, 32, 2)
        assert made.setup.footprint.weights == setup.footprint.weights + 8 * made.setup.slots.size


async def test_on_a_full_device_the_context_or_else_the_slots_give_way_and_else_the_adapter_fails(
    setup, tmp_path
):
    # The model's longest request just fills the device, and a slot takes about a quarter of that.
    footprint = replace(setup.footprint, max_model_len=7000)
    full = replace(setup, footprint=footprint, largest_grant=footprint.minimum)
    adapter = write_tiny_adapter(tmp_path / "large", rank=128)
    async with listing(full) as made:
        await made.set(a=adapter)
        assert 3500 < made.setup.footprint.max_model_len < 7000 and 1 < made.setup.slots.count < 8
        assert made.setup.footprint.minimum <= full.largest_grant
    async with listing(full, "--max-model-len=7000") as made:
        assert (await made.set(a=adapter))[0].problem.reason == "AdapterTooLarge"
        assert made.setup == full
        assert (await made.set(may_shorten=True, b=adapter))[0].stored
        assert made.setup.footprint.max_model_len < 7000


async def test_slots_stay_within_the_room_that_the_operator_can_grant(setup, tmp_path):
    room, adapter = setup.footprint.minimum, write_tiny_adapter(tmp_path / "large", rank=128)
    async with listing(setup, "--max-model-len=256") as made:
        await made.set(room=room, a=adapter)
        fewer = made.setup.slots.count
        assert 1 < fewer < 8 and made.setup.footprint.minimum <= room
        # With less room still, another adapter shares the slots that there are.
        assert (await made.set(room=1, a=adapter, b=adapter))[1].stored
        assert (made.setup.slots.count, made.refits) == (fewer, 1)


async def test_no_adapter_cuts_the_models_context_to_a_few_tokens(setup, tmp_path):
    setup = replace(setup, footprint=replace(setup.footprint, chunk=4096))
    async with listing(setup, "--max-loras=1") as made:
        await made.set(a=write_tiny_adapter(tmp_path / "large", rank=128))
    room = replace(made.setup.footprint, max_model_len=16).minimum
    assert 0 < made.setup.footprint.shortened(room).max_model_len < 256
    async with listing(setup) as made:
        (entry,) = await made.set(room=room, a=tmp_path / "large")
        assert (entry.problem.reason, made.setup) == ("AdapterTooLarge", setup)


async def test_a_removed_adapters_memory_is_freed_once_no_request_has_it(setup, tmp_path):
    async with listing(setup, "--max-cpu-loras=1", "--max-lora-rank=5") as made:
        store = made.registry.store
        (first,) = await made.set(a=write_tiny_adapter(tmp_path / "a"))
        held = first.stored
        content = os.pread(held.fd, held.size, held.offset)
        (second,) = await made.set(a=write_tiny_adapter(tmp_path / "b", seed=2))
        assert (held.fd, second.stored.fd) == store.fds
        await store.read_ahead(second.stored, ranks=1)
        assert any(content) and os.pread(held.fd, held.size, held.offset) == content
        del held
        gc.collect()
        while os.fstat(store.fds[0]).st_blocks:
            await asyncio.sleep(0.01)
        assert store.in_memory == 0


async def test_an_order_that_pins_the_commit_that_was_loaded_changes_nothing(setup, tmp_path):
    write_tiny_adapter(tmp_path / "snapshots" / "c0ffee")
    async with listing(setup) as made:
        (entry,) = await made.set(a=tmp_path)
        stored, pinned = entry.stored, Adapter("a", str(tmp_path), "c0ffee")
        made.registry.obey(Adapters((pinned,)))
        ((report,),) = {made.registry.reports}
        assert (report.adapter, report.state, report.commit) == (pinned, AdapterState.READY, "c0ffee")
        assert made.registry.listed["a"].stored is stored


async def test_size_gives_the_slots_that_serving_takes_and_a_bad_adapter_adds_none(
    setup, tiny_model, tmp_path
):
    def size(*flags):
        options = options_of(tiny_model, *flags)
        checkpoint = checkpoint_of(options)
        return with_adapters(model_size(checkpoint, options), checkpoint.spec, options)

    good = write_tiny_adapter(tmp_path / "good", rank=32)
    plain, enabled = size(), size("--enable-lora")
    listed = size("--lora-modules", f"bad={tmp_path}/none", json.dumps({"name": "good", "path": str(good)}))
    assert plain.cpu.weights == setup.footprint.weights == enabled.cpu.weights - plain.adapter_slots
    assert enabled.adapter_slots == listed.adapter_slots == 0 < plain.adapter_memory
    async with listing(setup) as made:
        await made.set(good=good)
        assert listed.cpu.weights == listed.cuda.weights == made.setup.footprint.weights
    assert made.setup.slots.size >= sum(tensor.nbytes for tensor in load_file(good / WEIGHTS).values())


@pytest.mark.parametrize(
    ("modules", "words"),
    [
        (["sql"], "neither NAME=PATH nor JSON"),
        (['{"name": "sql"}'], "missing required field `path`"),
        (["sql=/a", "sql=/b"], "uses the name sql"),
        (["m=/a"], "uses the name m"),
        ([f"a{index}=/a" for index in range(257)], "may have 256"),
    ],
)
def test_a_wrong_list_of_adapters_is_refused_on_the_command_line(modules, words):
    with pytest.raises(UsageError, match=words):
        parse(["serve", "m", "--lora-modules", *modules])
