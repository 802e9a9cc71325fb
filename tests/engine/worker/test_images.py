"""Images through the worker's loop, against transformers."""

import contextlib
import functools
import hashlib
import json
import time
from unittest import mock

import pytest
import torch
from msgspec.structs import replace

from hotseat_engine.ipc.heartbeat import read_heartbeat
from hotseat_engine.ipc.messages import Abort, LimitSteps, LogitsParams, Pixels, Resize, Tile
from hotseat_engine.worker import tower_steps
from hotseat_engine.worker.execution.features import TileFeatures
from hotseat_engine.worker.execution.inputs import pack
from hotseat_engine.worker.execution.model import LoadedModel
from tests.engine.adapted import save_adapter, with_adapters
from tests.engine.models import test_families
from tests.engine.models.test_towers import Case
from tests.engine.references import SIZES, save_assistant
from tests.engine.tiny import setup_of, with_host_kv
from tests.engine.vision_models import IMAGE_TOKEN, VISION_MODELS, reference_tokens, save_vision
from tests.engine.worker.inprocess import worker_of, worker_with
from tests.standins.graphs import running_ahead

COUNT = 6
QUICK = ["qwen3-vl", "gemma 3"]
EVERY = [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in VISION_MODELS]


class Chat(Case):
    """Also has its tiles as the front would send them, and the tokens that transformers goes on with."""

    def __init__(self, folder, reference):
        super().__init__(folder, reference)
        self.answer = reference_tokens(reference, self.inputs, COUNT)
        tower, self.sent = setup_of(folder).spec.tower, []
        for tile in self.tiles:
            pixels = Pixels(tile.numpy().tobytes(), *tile.shape[:2], tuple(self.mean), tuple(self.std))
            start = self.tokens.index(IMAGE_TOKEN, self.sent[-1].stop if self.sent else 0)
            digest = hashlib.sha256(pixels.data).digest()
            self.sent.append(Tile(digest, start, *tower.grid(*tile.shape[:2]), pixels))
        self.layers = len(self.sent) * max(tower.blocks.count, 1)

    def setup(self, budget=16):
        return with_host_kv(setup_of(self.folder, limits={"max_batch_tokens": budget}), 200)

    def order(self, worker, count=COUNT, **options):
        return replace(worker.order(self.tokens, count, **options), tiles=tuple(self.sent))


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    @functools.cache
    def chat(name):
        folder = tmp_path_factory.mktemp("vision")
        return Chat(folder, save_vision(name, folder))

    return chat


@contextlib.contextmanager
def tower_layers(before=lambda: None):
    """Gives the list of the tower's layers that have run."""
    layers, run = [], TileFeatures.run

    def counted(features, layer, kernels):
        before()
        run(features, layer, kernels)
        layers.append(layer)

    with mock.patch.object(TileFeatures, "run", counted):
        yield layers


def tokens_of(answer):
    return [token.token for token in answer]


@pytest.mark.parametrize("name", EVERY)
def test_chunks_beside_a_chat_and_graphs_give_the_numbers_of_transformers(chats, name):
    chat = chats(name)
    scored = LogitsParams(len(chat.tokens), logprobs=0, score_prompt=True)
    with worker_with(chat.setup()) as worker, tower_layers() as layers, running_ahead(worker):
        (alone,) = worker.answers([worker.order([1, 2, 3], 12)])
        beside, answer = worker.answers(
            [worker.order([1, 2, 3], 12), chat.order(worker, logits_params=scored)]
        )
        assert (tokens_of(beside), tokens_of(answer)) == (tokens_of(alone), chat.answer)
        expected = chat.expected.log_softmax(1)[range(len(chat.tokens) - 1), chat.tokens[1:]]
        assert [score.logprob for score in answer[0].prompt_scores] == pytest.approx(
            expected.tolist(), abs=1e-3
        )

        (again,) = worker.answers([chat.order(worker)])
        assert tokens_of(again) == chat.answer
        assert again[0].cached > chat.sent[0].stop and len(layers) == chat.layers


def test_a_step_that_copies_features_to_the_device_does_not_run_ahead(chats):
    chat, behind, on_device = chats("qwen3-vl"), [], TileFeatures.on_device

    def copy(features, wanted):
        behind.append(worker.loop._scheduler._in_flight)
        return on_device(features, wanted)

    with (
        worker_with(chat.setup(budget=4)) as worker,
        running_ahead(worker),
        mock.patch.object(TileFeatures, "on_device", copy),
    ):
        (answer,) = worker.answers([chat.order(worker)])
    assert tokens_of(answer) == chat.answer
    assert len(behind) > 1 and not any(behind)


@pytest.mark.parametrize("name", [*QUICK, pytest.param("qwen3.5", marks=pytest.mark.long)])
def test_a_sleep_after_every_step_loses_no_layer_of_the_tower(chats, name):
    chat = chats(name)
    with worker_with(chat.setup(budget=32)) as worker, tower_layers() as layers:
        kept = []

        def sleep():
            kept.append((len(layers), worker.stats and worker.stats.kept_chunk))
            # A wake has the next step scheduled anew, so the tower's turn is two steps away.
            if len(kept) % 2 == 0:
                worker.send(Resize(worker.footprint.overhead))
                worker.send(Resize(worker.setup.largest_grant))

        worker.send(LimitSteps(1e-9))
        (answer,) = worker.answers([chat.order(worker)], sleep)
        assert tokens_of(answer) == chat.answer and len(layers) == chat.layers
        # Each layer was a step of its own, which paid for a turn.
        assert {count for count, paid in kept if paid} >= set(range(1, chat.layers + 1))


def test_a_step_of_the_tower_ends_within_its_limit_and_names_its_request(chats):
    chat, now = chats("qwen3-vl"), [0.0]

    def take_time():
        assert read_heartbeat(worker.heartbeat_fd).requests == [order.request_id]
        now[0] += 0.04

    with (
        worker_with(chat.setup(budget=256)) as worker,
        tower_layers(take_time) as layers,
        mock.patch.object(time, "monotonic", lambda: now[0]),
    ):
        worker.send(LimitSteps(0.1))
        order, counts = chat.order(worker), []
        worker.answers([order], lambda: counts.append(len(layers)))
        assert sorted(set(counts)) == [0, 2, 4, 6]


def test_another_image_in_the_same_place_is_not_taken_from_the_cache(chats):
    chat = chats("qwen3-vl")
    first, last = chat.sent
    other = replace(last, digest=b"other", pixels=replace(last.pixels, data=last.pixels.data[::-1]))
    with worker_with(chat.setup()) as worker:
        orders = [replace(chat.order(worker), tiles=(first, other), cache_salt=salt) for salt in ("", "cold")]
        (_,), (warm,), (cold,) = (worker.answers([order]) for order in (chat.order(worker), *orders))
        assert tokens_of(warm) == tokens_of(cold) != chat.answer
        assert (warm[0].cached, cold[0].cached) == (last.start // 16 * 16, 0)


def test_an_abort_within_the_tower_frees_the_tile(chats):
    chat = chats("qwen3-vl")
    with worker_with(chat.setup(budget=256)) as worker, tower_layers() as layers:
        worker.send(LimitSteps(1e-9))
        worker.send(order := chat.order(worker))
        while not layers:
            worker.loop.step()
        worker.send(Abort(order.request_id))
        assert not worker.loop.step()
        assert not worker.loop.runner.model.features._begun
        assert tokens_of(*worker.answers([chat.order(worker)])) == chat.answer


def test_a_lack_of_memory_is_tried_again_and_ends_the_worker_only_if_it_lasts(chats):
    chat, lack = chats("gemma 3"), torch.OutOfMemoryError("CUDA out of memory")
    logits = LoadedModel.logits

    def no_room_for_tiles(model, chunks, **options):
        if any(chunk.spans for chunk in chunks):
            raise lack
        return logits(model, chunks, **options)

    with mock.patch.object(tower_steps.time, "sleep"):
        once = mock.Mock(side_effect=[None, lack, *[None] * chat.layers])
        with worker_with(chat.setup()) as worker, tower_layers(once):
            assert tokens_of(*worker.answers([chat.order(worker)])) == chat.answer
        for lasting in (
            tower_layers(mock.Mock(side_effect=lack)),
            mock.patch.object(LoadedModel, "logits", no_room_for_tiles),
        ):
            with worker_with(chat.setup()) as worker, lasting, pytest.raises(torch.OutOfMemoryError):
                worker.answers([chat.order(worker)])


@pytest.mark.long
@pytest.mark.parametrize(("name", "method"), [("qwen3.5", "mtp"), ("gemma 4", "mtp"), ("qwen3-vl", "ngram")])
def test_speculation_changes_no_token_and_a_drafter_has_the_targets_rope_positions(name, method, tmp_path):
    config, rotated = {"method": method, "num_speculative_tokens": 2, "prompt_lookup_min": 1}, {}
    if name == "qwen3.5":
        with mock.patch.object(test_families, "save_tiny", save_vision):
            reference, _ = test_families.save_with_mtp(name, tmp_path)
    else:
        reference = save_vision(name, tmp_path)
    if name == "gemma 4":
        with mock.patch.dict(SIZES, vocab_size=reference.config.text_config.vocab_size):
            save_assistant(tmp_path / "assistant")
        config["model"] = str(tmp_path / "assistant")

    def noting(*arguments, **options):
        packed = pack(*arguments, **options)
        if where := packed.fields.get("rope_positions"):
            positions, axes = packed.data[packed.fields["positions"]], packed.data[where].reshape(3, -1).T
            for position, own in zip(positions.tolist(), axes.tolist(), strict=True):
                assert rotated.setdefault(position, own) == own
        return packed

    chat = Chat(tmp_path, reference)
    flags = [f"--speculative-config={json.dumps(config)}", "--max-num-batched-tokens=16", "--max-num-seqs=2"]
    with (
        worker_of(tmp_path, *flags) as worker,
        mock.patch("hotseat_engine.worker.execution.model.pack", noting),
    ):
        assert tokens_of(*worker.answers([chat.order(worker, 24)])) == reference_tokens(
            reference, chat.inputs, 24
        )
        assert worker.verdicts and bool(rotated) == name.startswith("qwen")


@pytest.mark.long
def test_an_adapter_gives_pefts_tokens_and_shares_the_features_but_not_the_kv(chats, tmp_path):
    chat = chats("qwen3-vl")
    adapted = save_adapter(chat.reference, tmp_path, target_modules=["q_proj", "v_proj", "down_proj"])
    with (
        with_adapters(chat.setup(), [tmp_path]) as (setup, (stored,)),
        worker_with(setup) as worker,
        tower_layers() as layers,
    ):
        base, own = worker.answers([chat.order(worker), replace(chat.order(worker), adapter=stored)])
    assert tokens_of(base) == chat.answer != tokens_of(own) == reference_tokens(adapted, chat.inputs, COUNT)
    assert (own[0].cached, len(layers)) == (0, chat.layers)


@pytest.mark.long
def test_a_window_in_its_fewest_blocks_has_room_for_a_tile_that_cannot_be_split(tmp_path):
    large = {"images": {"max_soft_tokens": 280}, "max_position_embeddings": 4096}
    chat = Chat(tmp_path, save_vision("gemma 4", tmp_path, **large))
    with worker_of(tmp_path) as roomy:
        setup, footprint = roomy.setup, roomy.footprint
        assert footprint.windows and max(tile.stop - tile.start // 16 * 16 for tile in chat.sent) > 256
        with worker_with(
            replace(setup, max_blocks=footprint.request_blocks(len(chat.tokens) + COUNT))
        ) as worker:
            answers = worker.answers([replace(chat.order(worker), cache_salt=salt) for salt in "aba"])
    assert [tokens_of(answer) for answer in answers] == [chat.answer] * 3
