"""Images in the scheduler, over the toy model of `test_scheduler.py` and a toy tower."""

import math
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from hotseat_engine.ipc.messages import Generate, Pixels, SamplingParams, Tile
from hotseat_engine.scheduler.encoder_cache import TowerTerms
from hotseat_engine.scheduler.scheduler import Scheduler
from tests.engine.scheduler.test_scheduler import BLOCK, Bench, undisturbed

LAYERS, PLACEHOLDER = 3, 9


def embeddings(*parts):
    """A part is a list of tokens, or an image as its number and its length."""
    return [
        value
        for part in parts
        for value in (part if isinstance(part, list) else [100 * part[0] + at for at in range(part[1])])
    ]


class ImageBench(Bench):
    """A step of its tower is one layer. Its model sees features in the place of placeholders."""

    def __init__(self, blocks, *, whole=False, spare=0, budget=8, host=0):
        super().__init__(blocks, budget=budget, host=host)
        self.scheduler = Scheduler(
            block_size=BLOCK, max_num_seqs=4, host_slots=host, tower=TowerTerms(LAYERS, whole, spare)
        )
        self.resize(blocks)
        # By key: the image's number, and how many layers it has been through.
        self.tensors, self.layers_run = {}, 0
        schedule = self.scheduler.schedule
        self.scheduler.schedule = lambda _, work: self._embedded(schedule(budget, work), whole, budget)
        self.limits = (4, math.inf)

    def add(self, *parts, count=2, salt="", isolate_until=0):
        tokens, tiles, request = [], [], len(self.made)
        for part in parts:
            if isinstance(part, tuple):
                pixels = Pixels(bytes(part), 1, 1, (), ())
                tiles.append(Tile(bytes(part), len(tokens), 1, part[1], pixels))
            tokens += part if isinstance(part, list) else [PLACEHOLDER] * part[1]
        self.made[request] = []
        limit, sampling = len(tokens) + count, SamplingParams()
        self.scheduler.add(
            Generate(
                request, tokens, limit, frozenset(), sampling, isolate_until, cache_salt=salt, tiles=tiles
            )
        )
        return request

    def step(self):
        features = self.scheduler.features
        for key in features.take_dropped():
            del self.tensors[key]
        if not (job := features.next_job()):
            return super().step() or bool(features.next_job())
        key, index, pixels = job.layer
        image, done = (pixels.data[0], 0) if pixels else self.tensors[key]
        assert done == index
        self.tensors[key] = image, done + 1
        self.layers_run += 1
        self.scheduler.record_layer(job)
        features.clear_jobs()
        return True

    def _embedded(self, batch, whole, budget):
        if sum(len(chunk.tokens) for _, chunk in batch) > budget:
            ((_, chunk),) = batch
            assert whole and [span.stop for span in chunk.spans] == [chunk.start + len(chunk.tokens)]
        embedded = []
        for sequence, chunk in batch:
            values = dict(enumerate(chunk.tokens, chunk.start))
            for span in chunk.spans:
                image, done = self.tensors[span.key]
                assert done == LAYERS and (span.stop - 1 in values or not whole)
                values |= {at: 100 * image + at - span.start for at in values if span.start <= at < span.stop}
            embedded.append((sequence, replace(chunk, tokens=list(values.values()))))
        return embedded


def test_the_prefix_cache_tells_images_apart_and_a_hit_skips_the_tower():
    bench, text = ImageBench(40), [1, 2, 1, 2, 1, 2]
    for image, layers, cached in ((1, LAYERS, 0), (2, 2 * LAYERS, 4), (1, 2 * LAYERS, 20)):
        request = bench.add(text, (image, 10), text)
        bench.finish()
        assert bench.made[request] == undisturbed(embeddings(text, (image, 10), text), 2)
        assert (bench.layers_run, bench.cached[request]) == (layers, cached)


def test_an_image_is_not_run_again_after_other_text_unless_its_salt_differs_or_it_was_evicted():
    bench = ImageBench(40, spare=10)
    for text, image, salt, runs in ((0, 1, "", 1), (1, 1, "", 1), (2, 1, "other", 2), (3, 1, "", 3)):
        bench.add([text], (image, 10), [0], salt=salt)
        bench.finish()
        assert (bench.layers_run, len(bench.tensors)) == (runs * LAYERS, 1)


def test_decodes_take_turns_with_the_tower_and_it_runs_only_a_step_ahead():
    bench = ImageBench(40)
    chat = bench.add([1], count=50)
    bench.add(*[(image, 8) for image in range(1, 6)], [1])
    while bench.layers_run < 5 * LAYERS:
        bench.step()
        assert len(bench.made[chat]) >= bench.layers_run and len(bench.tensors) <= 2


def test_a_pause_after_each_kept_step_still_ends_the_request_and_repeats_no_layer():
    for host in (0, 20):
        bench, parts = ImageBench(20, host=host), ([1], (1, 12), [2], (2, 12), [1])
        request, turns = bench.add(*parts, count=1), 0
        while not bench.made[request]:
            bench.step()
            if bench.scheduler.take_stats().kept_chunk:
                turns += 1
                bench.resize(0)
                assert not bench.step()
                bench.resize(20)
        assert bench.made[request] == undisturbed(embeddings(*parts), 1)
        assert bench.layers_run == 2 * LAYERS
        # Without host memory, only the first image's layers are progress that a pause keeps.
        assert turns > 2 * LAYERS if host else turns == LAYERS


def test_choices_of_one_prompt_compute_a_tile_that_cannot_be_split_once():
    bench, parts = ImageBench(60, whole=True), ([1, 2], (1, 14), [1, 2])
    for _ in range(3):
        bench.add(*parts, count=1)
    bench.finish()
    assert (bench.layers_run, bench.computed) == (LAYERS, 18 + 2 + 2)


PARTS = st.lists(st.integers(0, 2), min_size=1, max_size=5) | st.tuples(
    st.integers(1, 3), st.sampled_from([1, 6, 11])
)
EVENTS = st.one_of(
    st.tuples(st.just("add"), st.lists(PARTS, min_size=1, max_size=3), st.sampled_from([0, 0, 99])),
    st.tuples(st.just("step"), st.integers(1, 9), st.sampled_from([1, math.inf])),
    st.tuples(st.just("resize"), st.sampled_from([0, 12, 30]), st.none()),
    st.tuples(st.just("abort"), st.integers(0, 3), st.none()),
)


@settings(max_examples=60)
@given(st.lists(EVENTS, max_size=20), st.booleans(), st.sampled_from([0, 12]), st.sampled_from([0, 4, 30]))
def test_no_disturbance_changes_an_answer_or_leaks_features(events, whole, spare, host):
    bench, expected = ImageBench(30, whole=whole, spare=spare, host=host), {}
    for kind, value, option in events:
        if kind == "add":
            expected[bench.add(*value, count=4, isolate_until=option)] = undisturbed(embeddings(*value), 4)
        elif kind == "step":
            bench.work = option
            for _ in range(value):
                bench.step()
        elif kind == "resize":
            bench.resize(value)
        else:
            bench.scheduler.remove(value)
            expected.pop(value, None)
    bench.resize(12)
    bench.finish()
    assert {request: bench.made[request] for request in expected} == expected
    assert sum(key[1] for key in bench.tensors) <= spare
