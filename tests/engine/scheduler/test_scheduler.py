"""The scheduler, over a toy model whose every token depends on all the KV that it is pointed to."""

import math
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotseat_engine.ipc.messages import Generate, SamplingParams
from hotseat_engine.scheduler.scheduler import Scheduler

BLOCK = 4


def following(tokens):
    return hash(tuple(tokens)) % 3


def undisturbed(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(following(tokens))
    return tokens[len(prompt) :]


class Bench:
    def __init__(self, blocks, *, seqs=4, budget=8, prefix_caching=True, host=0, drafts=0, span=math.inf):
        self.scheduler = Scheduler(
            block_size=BLOCK,
            max_num_seqs=seqs,
            prefix_caching=prefix_caching,
            host_slots=host,
            draft_tokens=drafts,
            attention_span=span,
        )
        self.limits, self.work = (seqs, budget), math.inf
        self.kv, self.host = {}, [None] * host
        self.moved = Counter()
        self.made, self.cached, self.finishes = {}, {}, {}
        self.batches = []
        self.resize(blocks)

    def add(self, prompt, count, stop=(), isolate_until=0, adapter="", **fields):
        request = len(self.made)
        self.made[request] = []
        sampling = frozenset(stop), SamplingParams()
        message = Generate(request, prompt, len(prompt) + count, *sampling, isolate_until, **fields)
        self.scheduler.add(message, adapter)
        return request

    def resize(self, blocks):
        self.scheduler.resize(blocks)
        self.move()
        self.blocks = blocks
        self.kv = {slot: prefix for slot, prefix in self.kv.items() if slot[0] < blocks}

    @property
    def computed(self):
        return sum(map(sum, self.batches))

    def move(self):
        for kind, source, target in self.scheduler.pool.take_copies():
            self.moved[kind] += 1
            rows = (
                self.host[source] if kind == "restore" else [self.kv.get((source, at)) for at in range(BLOCK)]
            )
            if kind == "offload":
                self.host[target] = rows
            else:
                assert 0 < target < self.scheduler.pool.size
                self.kv |= {(target, at): row for at, row in enumerate(rows)}

    def step(self, pick=following):
        batch = self.scheduler.schedule(self.limits[1], self.work)
        self.move()
        chunks = [chunk for _, chunk in batch]
        assert len(chunks) <= self.limits[0]
        assert sum(len(chunk.tokens) for chunk in chunks) <= self.limits[1]
        picked = []
        for chunk in chunks:
            assert all(0 < block < self.blocks for block in chunk.blocks)
            slots = [(chunk.blocks[at // BLOCK], at % BLOCK) for at in range(chunk.start + len(chunk.tokens))]
            # Like real KV, an entry is good only after the very tokens that it was computed after.
            tokens = [self.kv[slot][-1] for slot in slots[: chunk.start]] + chunk.tokens
            self.kv |= {slots[at]: tokens[: at + 1] for at in range(chunk.start, len(tokens))}
            assert all(self.kv[slot] == tokens[: at + 1] for at, slot in enumerate(slots))
            picked += [pick(tokens[: len(tokens) - chunk.drafts])] if chunk.sampling else []
        for token in self.scheduler.record(batch, picked) + self.speculate(batch):
            self.made[token.request_id].append(token.token)
            self.cached[token.request_id], self.finishes[token.request_id] = token.cached, token.finish
        self.batches.append([len(chunk.tokens) for chunk in chunks])
        return bool(batch)

    def speculate(self, batch):
        """The tokens after drafts that were right. In the next drafts, every third position is wrong."""
        tokens = []
        for sequence, chunk in batch:
            while chunk.drafts and sequence.confirms(chunk):
                tokens += self.scheduler.record([(sequence, sequence.chunk(1))], [following(sequence.tokens)])
            right = undisturbed(sequence.tokens, self.scheduler.room_for_drafts(sequence))
            sequence.drafts = [token + (at % 3 == 0) for at, token in enumerate(right, len(sequence.tokens))]
        return tokens

    def finish(self):
        for _ in range(2000):
            if not self.step():
                return
        raise AssertionError("it never finished")


def test_a_long_prompt_is_prefilled_in_chunks_while_others_decode():
    bench = Bench(20)
    bench.add([1], 5)
    bench.step()
    bench.add([2] * 17, 1)
    bench.finish()
    assert bench.batches[1:4] == [[1, 7], [1, 7], [1, 3]]


def test_a_suspect_shares_no_step_until_it_is_cleared():
    bench = Bench(20)
    bench.add([1, 1], 2)
    bench.add([2] * 3, 3, isolate_until=5)
    bench.finish()
    assert bench.batches[:4] == [[2], [3], [1], [1]]


def test_a_shared_prefix_is_computed_once():
    for caching, cached in ((True, 8), (False, 0)):
        bench = Bench(20, prefix_caching=caching)
        bench.add([1] * 10, 1)
        bench.finish()
        second = bench.add([1] * 9 + [2], 1)
        bench.finish()
        assert bench.cached[second] == cached


def ask_after_one_opening(bench, question):
    prompt = [1] * 6 + [question] * 4
    request = bench.add(prompt, 2)
    bench.finish()
    assert bench.made[request] == undisturbed(prompt, 2)
    return bench.cached[request]


@pytest.mark.parametrize("blocks", [20, 4], ids=["copied", "with no room for a copy"])
def test_prompts_that_keep_parting_within_a_block_get_its_start_from_the_cache(blocks):
    bench = Bench(blocks)
    assert [ask_after_one_opening(bench, question) for question in (2, 3, 4, 5)] == [0, 4, 6, 6]


def test_the_start_of_a_block_comes_back_from_the_host_too():
    bench = Bench(20, host=8)
    for question in (2, 3):
        ask_after_one_opening(bench, question)
    bench.resize(0)
    bench.resize(20)
    assert ask_after_one_opening(bench, 4) == 6


def test_a_block_that_another_request_uses_is_not_taken_for_its_start():
    bench = Bench(6, budget=16)
    ask_after_one_opening(bench, 2)
    running = bench.add([1] * 6 + [3] * 4, 6)
    bench.step()
    assert ask_after_one_opening(bench, 4) == 4
    assert bench.made[running] == undisturbed([1] * 6 + [3] * 4, 6)


def test_a_wholly_cached_prompt_still_computes_its_last_token():
    bench = Bench(20)
    for _ in range(2):
        request = bench.add([1] * 8, 2)
        bench.finish()
    assert (bench.cached[request], bench.made[request]) == (4, undisturbed([1] * 8, 2))


def test_when_kv_runs_out_the_newest_gives_way_and_both_finish():
    bench = Bench(5)
    old, new = bench.add([1, 2, 0], 12), bench.add([2, 1, 0], 12)
    while not bench.finishes.get(old):
        bench.step()
    assert bench.scheduler.take_stats().preemptions == 1
    assert len(bench.made[new]) < 12
    bench.finish()
    assert bench.made == {old: undisturbed([1, 2, 0], 12), new: undisturbed([2, 1, 0], 12)}


def test_nothing_runs_while_asleep_and_no_cache_outlives_its_blocks():
    bench = Bench(20)
    bench.add([1] * 12, 1)
    bench.finish()
    bench.resize(0)
    request = bench.add([1] * 12, 1)
    assert not bench.step()
    bench.resize(20)
    bench.finish()
    assert bench.cached[request] == 0


def test_a_shrink_moves_what_fits_and_stops_and_repeats_nothing():
    bench = Bench(20, budget=40)
    first = bench.add([0] * 23, 2)
    bench.add([1] * 9, 1)
    last = bench.add([2] * 5, 3)
    bench.step()
    bench.scheduler.remove(first)
    bench.resize(5)
    assert (bench.moved, bench.scheduler.take_stats().running) == ({"shift": 2}, 1)
    bench.finish()
    assert (bench.made[last], bench.computed) == (undisturbed([2] * 5, 3), 23 + 9 + 5 + 2)


def test_a_shrink_keeps_the_newest_of_the_prefix_cache_wherever_it_lies():
    bench = Bench(20)
    for token in (0, 1, 2):
        bench.add([token] * 9, 1)
        bench.finish()
    bench.resize(4)
    request = bench.add([2] * 9, 1)
    bench.finish()
    assert bench.cached[request] == 8


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize(("host", "again"), [(5, 0), (4, 3), (3, 7), (2, 9), (0, 17)])
def test_a_paused_request_computes_again_only_what_the_host_could_not_hold(host, again, caching):
    bench = Bench(20, budget=40, host=host, prefix_caching=caching)
    old, new = bench.add([1] * 9, 4), bench.add([2] * 6, 4)
    bench.step()
    bench.step()
    bench.resize(0)
    bench.resize(20)
    bench.finish()
    assert bench.made == {old: undisturbed([1] * 9, 4), new: undisturbed([2] * 6, 4)}
    assert bench.computed == 9 + 6 + 2 * 3 + again


def test_the_prefix_cache_outlives_sleep_on_the_host_and_goes_there_once():
    bench = Bench(20, host=8)
    for _ in range(3):
        request = bench.add([1] * 13, 1)
        bench.finish()
        bench.resize(0)
        bench.resize(20)
    assert (bench.cached[request], bench.moved) == (12, {"offload": 3, "restore": 6})


def test_a_block_on_its_way_back_is_not_pushed_out_by_those_that_make_room_for_it():
    bench = Bench(5, budget=16, host=3)
    for token in (1, 2, 1):
        request = bench.add([token] * 13, 1)
        bench.finish()
    assert (bench.cached[request], bench.made[request]) == (12, undisturbed([1] * 13, 1))


def test_a_stop_token_and_a_nan_each_end_their_request():
    bench = Bench(20)
    stopped, broken = bench.add([1], 9, stop=[7]), bench.add([2] * 4, 9)
    bench.step(lambda tokens: 7 if tokens == [1] else None)
    assert bench.finishes == {stopped: "stop", broken: "error"}
    assert not bench.step()


def test_drafts_leave_room_in_a_step_for_a_prompt():
    bench = Bench(40, budget=12, drafts=8)
    bench.add([1], 30)
    bench.add([2], 30)
    bench.step()
    bench.add([0] * 20, 1)
    bench.step()
    assert bench.batches[1] == [4, 4, 4]


prompts = st.lists(st.integers(0, 1), min_size=1, max_size=14)


def test_prompts_share_the_work_of_a_step_and_decodes_never_wait_for_it():
    bench = Bench(100, budget=64)
    bench.add([1], 9)
    bench.step()
    bench.work = 12
    bench.add([2] * 20, 1)
    bench.add([0] * 20, 1)
    bench.step()
    bench.step()
    assert bench.batches[1:] == [[1, 12], [1, 8, 8]]


def test_two_requests_share_a_prompt_though_it_takes_several_short_steps():
    bench = Bench(100, budget=64)
    bench.work = 8
    for _ in range(2):
        bench.add([1] * 41, 1)
    bench.finish()
    assert bench.computed == 42


def test_chunks_shrink_as_attention_takes_more_of_their_work():
    bench = Bench(100, budget=64, span=40)
    bench.work = 40
    bench.add([1] * 80, 1)
    bench.finish()
    assert [batch for batch in bench.batches if batch] == [[40], [20], [16], [4]]


def test_a_chunk_counts_as_kept_only_while_it_is_new_and_fits_on_the_host():
    bench, kept = Bench(100, host=4), []
    bench.add([1] * 40, 1)
    for _ in range(3):
        bench.step()
        kept.append(bench.scheduler.take_stats().kept_chunk)
    bench.resize(0)
    bench.resize(100)
    bench.step()
    assert [*kept, bench.scheduler.take_stats().kept_chunk] == [True, True, False, False]


def test_a_cache_that_was_saved_ahead_needs_no_copy_at_a_sleep():
    bench, prompt = Bench(100, host=8), list(range(21))
    bench.add(prompt, 1)
    bench.finish()
    for _ in range(3):
        bench.scheduler.pool.save_ahead(2)
        bench.move()
    assert bench.moved["offload"] == 5
    bench.resize(0)
    bench.resize(100)
    again = bench.add(prompt, 1)
    bench.finish()
    assert (bench.moved["offload"], bench.cached[again]) == (5, 20)


events = st.one_of(
    st.tuples(st.just("limit"), st.sampled_from([1, 10, math.inf])),
    st.tuples(st.just("save"), st.integers(1, 3)),
    st.tuples(st.just("add"), prompts, st.integers(1, 10)),
    st.tuples(st.just("step"), st.integers(1, 6)),
    st.tuples(st.just("resize"), st.sampled_from([0, 7, 8, 12, 30])),
    st.tuples(st.just("abort"), st.integers(0, 5)),
)


@given(
    st.lists(events, min_size=5, max_size=40),
    st.integers(3, 12),
    st.sampled_from([0, 1, 4, 500]),
    st.booleans(),
    st.sampled_from([0, 3]),
)
def test_whatever_happens_each_request_gets_the_tokens_of_an_undisturbed_run(
    script, budget, host, caching, drafts
):
    bench, expected, most = (
        Bench(8, seqs=3, budget=budget, host=host, prefix_caching=caching, drafts=drafts),
        {},
        0,
    )
    for event, *arguments in script:
        if event == "add":
            expected[bench.add(*arguments)] = undisturbed(*arguments)
            most += len(arguments[0]) + arguments[1] - 1
        elif event == "step":
            for _ in range(*arguments):
                bench.step()
        elif event == "resize":
            bench.resize(*arguments)
        elif event == "limit":
            (bench.work,) = arguments
        elif event == "save":
            if bench.scheduler.idle:
                bench.scheduler.pool.save_ahead(*arguments)
                bench.move()
        else:
            bench.scheduler.remove(*arguments)
            expected.pop(*arguments, None)
    bench.resize(7)
    bench.finish()
    assert {request: bench.made[request] for request in expected} == expected
    assert bench.scheduler.pool.available == 6, "a block has leaked"
    assert host < 500 or drafts or bench.computed <= most, "a token was computed twice"
