"""`size` on checkpoints that people deploy, of which only the configs and the headers are real."""

import math
import re

import pytest
from msgspec.structs import replace

from hotseat_engine.config.sizing import checkpoint_of, model_size
from hotseat_engine.models.layout import stored_shapes
from hotseat_engine.scheduler.batch import ScheduledChunk, WindowTable
from hotseat_engine.worker.execution.graphs import PaddedStep
from hotseat_kernels.triton.kernels import TRITON
from tests.engine.hub_checkpoints.releases import RELEASES, size_of
from tests.engine.tiny import GREEDY
from tests.engine.worker.execution.test_graphs import captured
from tests.engine.worker.inprocess import options_of
from tests.engine.worker.shapes import meta_model

# These releases are marked long, so `make test` runs only the others.
LONG = re.compile(
    "A3B-|Air$|120b|Qwen3.6-27B|Devstral|Qwen3-|GLM.*FP8|compressed|Ministral|Phi|granite|gemma"
)
# Pixtral's tower and Gemma's projection of sound are not run.
UNSERVED = re.compile(r"vision_tower\.(?!vision_model)|multi_modal_projector\.(?!mm_)|model\.embed_audio")
# Serving needs no scales of activations or of 16-bit KV, and a drafter no embedding or head of its own.
UNREAD = re.compile(
    r"(input_scale|input_global_scale|activation_scale|weight_shape|[kv]_scale|g_idx)$"
    r"|\d\.(embed_tokens|shared_head\.head)\.weight"
)


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.long] * bool(LONG.search(name))) for name in RELEASES],
)
def inspected(request, tmp_path_factory):
    """A release, its headers, and what the engine makes of it on two ranks, with its own drafter."""
    release, folder = RELEASES[request.param], tmp_path_factory.mktemp("release")
    headers = release.save(folder)
    flags = ['--speculative-config={"method": "mtp"}'] if release.mtp else []
    options = options_of(folder, "--tensor-parallel-size=2", *flags)
    try:
        checkpoint = checkpoint_of(options)
    finally:
        # The file is sparse, and a copy of the temporary folder would take its full size.
        (folder / "model.safetensors").unlink()
    return release, headers, checkpoint.spec, model_size(checkpoint, options)


def test_size_counts_just_the_tensors_that_serving_needs(inspected):
    release, headers, spec, size = inspected
    totals = {
        "total_size": size_of(headers),
        "tensors": len(headers),
        "parameters": sum(math.prod(shape) for _, shape in headers.values() if shape),
    }
    assert {name: totals[name] for name in release.totals} == release.totals

    needed = {name: x for name, x in headers.items() if not UNSERVED.match(name) and not UNREAD.search(name)}
    drafting = {name for name in needed if release.mtp and name.startswith(release.mtp)}
    for model, names in ((spec, needed.keys() - drafting), (spec.drafter, drafting)):
        assert {name for name in (stored_shapes(model) if model else ()) if not UNREAD.search(name)} == names
    # Both ranks hold the norms and the routers, and a scale may be repeated for each row.
    assert size_of(needed) <= 2 * size.cuda.weights < 1.05 * size_of(needed)
    assert size.dtype != "float32"


def test_a_releases_step_can_be_captured_and_fixes_nothing_that_varies(inspected):
    spec = inspected[2].for_rank(1)
    # The first six layers include every kind that a release has.
    decoder = meta_model(replace(spec, layers=spec.layers[:6], drafter=None)).decoder
    drafts, state = spec.draft_tokens, [7] * decoder.plan.state_blocks
    step = PaddedStep(decoder, TRITON, 8, 4096)
    blocks, windows = list(range(1, 257)), decoder.plan.windows
    held = {"state": state, "window": WindowTable(0, blocks * windows.tables) if windows else None}
    chunks = [
        ScheduledChunk([7] * (1 + drafts), start, blocks, GREEDY, drafts=drafts, **held)
        for start in (5, 1000, 4000)
    ]
    launches, _ = with_padding_alone = captured(step, [], 8)
    assert len(launches) >= 4 * 6
    assert captured(step, chunks, 8) == with_padding_alone
