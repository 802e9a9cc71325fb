"""Vision towers, and their features in the decoder, against transformers."""

import functools
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from hotseat_engine.scheduler.batch import ScheduledChunk
from hotseat_engine.worker.execution.inputs import pack
from hotseat_kernels.checks.trials import distance
from hotseat_kernels.reference.kernels import REFERENCE
from tests.engine.tiny import on_ranks, setup_of
from tests.engine.vision_models import (
    IMAGE_TOKEN,
    VISION_MODELS,
    picture,
    reference_inputs,
    save_vision,
)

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
        """Those of every position, from one step."""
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
        return distance(results, [self.expected()] * len(results))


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
