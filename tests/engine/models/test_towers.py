"""Vision towers, and their features in the decoder, against transformers."""

import functools
import json
import shutil
from dataclasses import replace

import msgspec
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from hotseat_engine.checkpoint.inspect import inspect
from hotseat_engine.models.footprint import estimate
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.scheduler.batch import ScheduledChunk
from hotseat_engine.worker.execution.inputs import pack
from hotseat_kernels.checks.trials import distance
from hotseat_kernels.cpu.kernels import COMPILED
from hotseat_kernels.reference.kernels import REFERENCE
from tests.engine.models.test_families import edit_config
from tests.engine.models.test_footprint import Allocations
from tests.engine.tiny import on_ranks, setup_of
from tests.engine.vision_models import (
    IMAGE_TOKEN,
    VISION_MODELS,
    picture,
    reference_inputs,
    save_vision,
)
from tests.quantized import LAYERS, SCHEMES, compress
from tests.standins.cuda_process import in_cuda_process

PICTURES = [picture(40, 24), picture(17, 50, seed=1)]
CHAT = [
    {"role": "user", "content": [{"type": "text", "text": "This:"}, {"type": "image"}]},
    {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "And that?"}]},
]
QUICK = ["idefics3", "qwen3-vl", "gemma 3", "gemma 4", "gemma 4 small", "gemma 4 unified"]


class Case:
    """A saved model, the tiles of `PICTURES`, and what transformers makes of `CHAT`."""

    def __init__(self, folder, reference):
        self.folder, self.reference = folder, reference
        self.inputs = reference_inputs(folder, CHAT, PICTURES)
        settings = json.loads((folder / "preprocessor_config.json").read_text())
        self.mean, self.std = settings.get("image_mean", [0] * 3), settings.get("image_std", [1] * 3)
        self.tokens = self.inputs["input_ids"][0].tolist()
        self.tiles = self._tiles(reference.config.vision_config)

    @functools.cached_property
    @torch.inference_mode()
    def expected(self):
        model, inputs = self.reference, self.inputs
        if model.config.model_type == "gemma4_unified":
            # Its `forward` has masks of its own, and these are the ones that it generates with.
            embedded, kinds = torch.empty(*inputs["input_ids"].shape, 0), inputs["mm_token_type_ids"]
            masks = model.create_masks_for_generate(model.config, embedded, None, None, None, kinds)
            inputs = inputs | {"attention_mask": masks}
        return model(**inputs, use_cache=False).logits[0]

    def _tiles(self, vision):
        if "image_grid_thw" in self.inputs:
            sizes = self.inputs["image_grid_thw"][:, [2, 1]] * vision.patch_size
        elif "image_position_ids" in self.inputs:
            patch = getattr(vision, "model_patch_size", vision.patch_size)
            sizes = (self.inputs["image_position_ids"].amax(1) + 1) * patch
        else:
            normalized = self.inputs["pixel_values"].flatten(0, -4).permute(0, 2, 3, 1)
            return list(
                ((normalized * torch.tensor(self.std) + torch.tensor(self.mean)) * 255).round().byte()
            )
        resized = (
            each.resize(size, Image.BICUBIC) for each, size in zip(PICTURES, sizes.tolist(), strict=True)
        )
        return [torch.from_numpy(np.array(each)) for each in resized]

    def features(self, tower, pixels, kernels=REFERENCE):
        state, size = tower.begin(pixels, self.mean, self.std, kernels), pixels.shape[:2]
        for index in range(tower.depth):
            state = tower.layer(index, state, size, kernels)
        return tower.finish(state, size, kernels)

    @torch.inference_mode()
    def logits(self, model, kernels=REFERENCE):
        """Returns the logits of every position, from one step."""
        decoder, count = model.decoder, len(self.tokens)
        rows = (torch.tensor(self.tokens) == IMAGE_TOKEN).nonzero()[:, 0]
        positions, last_seen, done = torch.arange(count).repeat(3, 1), torch.arange(count), 0
        for tile in self.tiles:
            down, across = decoder.spec.tower.grid(*tile.shape[:2])
            own = torch.arange(down * across)
            first, done = int(rows[done]), done + len(own)
            stop = first + len(own)
            last_seen[first:stop] = stop - 1
            positions[:, first:stop] = positions[0, first] + torch.stack(
                (0 * own, own // across, own % across)
            )
            positions[:, stop:] -= len(own) - max(down, across)
        states = decoder.plan.state_blocks
        blocks = list(range(1, 1 + states + -(-count // 16)))
        chunk = ScheduledChunk(self.tokens, 0, blocks[states:], None, state=blocks[:states])
        packed = pack([chunk], decoder, model.blocks)
        inputs = replace(
            packed.inputs(torch.from_numpy(packed.data)),
            rope_positions=positions.flatten() if decoder.spec.has_mrope else None,
            last_seen=last_seen if decoder.spec.whole_tiles else None,
            image_rows=rows,
            image_features=torch.cat([self.features(decoder.tower, tile, kernels) for tile in self.tiles]),
        )
        return decoder.logits(decoder.hidden(inputs, kernels), kernels)

    def error(self, folder=None, kernels=REFERENCE, **options):
        setup = setup_of(folder or self.folder, limits={"max_model_len": 512}, **options)
        results = on_ranks(setup, functools.partial(self.logits, kernels=kernels))
        return distance(results, [self.expected] * len(results))


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    @functools.cache
    def case(name):
        folder = tmp_path_factory.mktemp("model")
        return Case(folder, save_vision(name, folder))

    return case


def some_long(names, quick):
    return [pytest.param(name, marks=[pytest.mark.long] * (name not in quick)) for name in names]


@pytest.mark.parametrize("ranks", some_long([1, 2, 4], [2]))
@pytest.mark.parametrize("name", some_long(VISION_MODELS, QUICK))
def test_logits_over_two_images_equal_transformers(name, ranks, cases):
    assert cases(name).error(ranks=ranks) < 1e-4


@pytest.mark.parametrize("name", some_long(QUICK, ["qwen3-vl"]))
def test_the_compiled_kernels_give_the_same_logits(name, cases):
    assert cases(name).error(kernels=COMPILED) < 1e-4


@pytest.mark.parametrize("dtype", some_long(["bfloat16", "float16"], ["bfloat16"]))
@pytest.mark.parametrize("name", some_long(QUICK, ["qwen3-vl", "gemma 4"]))
def test_features_in_16_bits_are_near_those_in_32(name, dtype, cases):
    case = cases(name)

    def features(dtype):
        setup = setup_of(case.folder, dtype)
        return on_ranks(setup, lambda model: case.features(model.decoder.tower, case.tiles[0]))

    (found,) = features(dtype)
    assert found.dtype == getattr(torch, dtype)
    assert distance([found.float()], features("float32")) < 0.1


def test_ranks_that_do_not_divide_a_tower_each_hold_all_of_it(tmp_path):
    case = Case(tmp_path, save_vision("qwen3-vl", tmp_path, vision={"hidden_size": 24, "num_heads": 3}))
    assert case.error(ranks=2) < 1e-4


@pytest.mark.parametrize("name", some_long(["gemma 3", "gemma 4 unified", "qwen3-vl moe"], ["gemma 3"]))
def test_a_tower_loads_under_the_names_that_transformers_now_gives_it(name, cases, tmp_path):
    case = cases(name)
    shutil.copytree(case.folder, tmp_path, dirs_exist_ok=True)
    case.reference.save_pretrained(tmp_path, save_original_format=False)
    assert case.error(tmp_path) < 1e-4


@pytest.mark.parametrize(
    ("name", "kind", "quantized"),
    [
        ("qwen3-vl", "fp8", ""),
        pytest.param("qwen3-vl", "int4", r"visual.*(qkv|attn.proj|fc.)$", marks=pytest.mark.long),
        pytest.param("idefics3", "fp8", r"vision_model.*(_proj|fc.)$", marks=pytest.mark.long),
        pytest.param("gemma 4 small", "int4", r"vision.*(linear|projection)$", marks=pytest.mark.long),
    ],
)
def test_a_quantized_model_takes_images_whether_its_tower_is_plain_or_not(name, kind, quantized, tmp_path):
    plain, unpacked = tmp_path / "plain", tmp_path / "unpacked"
    # The decoder's matrices have the same shapes as some of the tower's.
    sizes = {"hidden_size": 32, "intermediate_size": 64}
    tower = sizes | ({"out_hidden_size": 32} if name == "qwen3-vl" else {})
    save_vision(name, plain, vision=tower, **sizes)
    patterns = [rf"(?!.*connector){LAYERS}", *([f".*{quantized}"] if quantized else [])]
    folder = compress(plain, tmp_path / "model", dict.fromkeys(patterns, SCHEMES[kind]), unpacked=unpacked)
    case = Case(unpacked, AutoModelForImageTextToText.from_pretrained(unpacked, attn_implementation="eager"))
    assert case.error(folder, ranks=2) < 1e-4
    assert hasattr(setup_of(folder).spec.tower.format, "storages") == bool(quantized)


def without_a_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.visual.merger.norm.bias"]
    save_file(tensors, folder / "model.safetensors")


def with_vision_config(folder, **changes):
    edit_config(folder, lambda config: config | {"vision_config": config["vision_config"] | changes})


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (without_a_tensor, "lacks tensors of its vision tower: model.visual.merger.norm.bias"),
        (lambda folder: (folder / "preprocessor_config.json").unlink(), "lacks preprocessor_config.json"),
        (lambda folder: (folder / "preprocessor_config.json").write_text("{"), "preprocessor_config.json"),
        (lambda folder: (folder / "preprocessor_config.json").write_text('{"size": 3}'), "are invalid"),
        (functools.partial(with_vision_config, intermediate_size=8), "but its config says (8,)"),
        (lambda folder: (folder / "preprocessor_config.json").write_text('{"max_pixels": 9}'), "are invalid"),
        (lambda folder: edit_config(folder, lambda config: config | {"image_token_id": 999}), "outside its"),
        (functools.partial(with_vision_config, hidden_act="mish"), "the activation mish"),
    ],
)
def test_a_model_whose_tower_cannot_run_is_served_as_text_and_says_why(damage, words, cases, tmp_path):
    shutil.copytree(cases("qwen3-vl").folder, tmp_path, dirs_exist_ok=True)
    damage(tmp_path)
    checkpoint = inspect(str(tmp_path), "main", "auto")
    assert checkpoint.spec.tower is None
    assert words in checkpoint.no_images


@pytest.mark.parametrize("name", QUICK)
def test_a_worker_receives_the_tower_that_the_front_sent(name, cases):
    spec = setup_of(cases(name).folder).spec
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(spec), type=ModelSpec) == spec


@pytest.mark.parametrize(
    ("name", "size"),
    [("qwen3-vl", (8, 12)), ("qwen3-vl", (0, 8)), ("qwen3-vl", (8, 8 * 65)), ("gemma 3", (48, 48))],
)
def test_a_tile_of_broken_tokens_or_too_many_is_refused(name, size, cases):
    with pytest.raises(ValueError, match="whole squares"):
        setup_of(cases(name).folder).spec.tower.grid(*size)


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("name", "inner"),
    [
        ("qwen3-vl", 128),
        ("gemma 3", 40),
        ("gemma 4 small", 40),
        ("gemma 4 small", 128),
        ("gemma 4 unified", 0),
    ],
)
def test_the_largest_tile_needs_no_more_than_is_booked_for_it(name, inner, dtype, tmp_path):
    case = Case(tmp_path, save_vision(name, tmp_path, vision={"intermediate_size": inner}))
    setup = setup_of(case.folder, dtype)

    def peak(model):
        with Allocations() as allocations:
            case.features(model.decoder.tower, torch.zeros(*setup.spec.tower.largest, 3, dtype=torch.uint8))
        return allocations.peak

    (needed,) = on_ranks(setup, peak)
    assert needed < setup.spec.tower.activations(setup.spec) < 5 * needed


def test_a_footprint_counts_the_tower_only_if_the_spec_has_it(cases):
    spec = setup_of(cases("qwen3-vl").folder).spec
    large = msgspec.structs.replace(spec.tower, max_tokens=2**16)
    seeing, blind = (
        estimate(
            msgspec.structs.replace(spec, tower=tower),
            "cuda",
            max_model_len=64,
            max_num_seqs=1,
            max_batch_tokens=64,
        )
        for tower in (large, None)
    )
    tower_bytes = 4 * sum(each.numel() for each in cases("qwen3-vl").reference.model.visual.parameters())
    assert tower_bytes <= seeing.weights - blind.weights < 1.1 * tower_bytes
    assert seeing.activations > large.activations(spec) > blind.activations


@pytest.mark.long
@pytest.mark.parametrize("name", ["gemma 4 small", "gemma 4 unified"])
@in_cuda_process
def test_the_interpreted_triton_kernels_give_the_same_features(name, tmp_path):
    from hotseat_kernels.triton.kernels import TRITON

    case = Case(tmp_path, save_vision(name, tmp_path))

    def both(model):
        tower = model.decoder.tower
        unit = tower.spec.smallest[0]
        return [case.features(tower, case.tiles[0][:unit, : 2 * unit], each) for each in (TRITON, REFERENCE)]

    ((found, expected),) = on_ranks(setup_of(tmp_path), both)
    assert distance([found], [expected]) < 1e-4
