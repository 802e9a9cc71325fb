"""Fairness among API keys, priorities and lines, over the toy model that checks all KV.

A line is one request of a Batch API job. Until it is due, it runs only in what interactive requests leave.
"""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotseat_engine.ipc.messages import Standing
from hotseat_engine.scheduler.scheduler import Scheduler
from tests.engine.scheduler.test_scheduler import Bench, undisturbed
from tests.engine.scheduler.test_text_queue import queue_with, request, take_step

HEAVY, LIGHT, LINE = Standing("heavy"), Standing("light"), Standing("heavy", due=100.0)


def run(bench, steps):
    for _ in range(steps):
        bench.step()


def steps_until_a_token(bench, request_id):
    before = len(bench.batches)
    while not bench.made[request_id]:
        assert bench.step()
    return len(bench.batches) - before


def made_by(bench, requests):
    return sum(len(bench.made[each]) for each in requests)


def flood(bench, standing, count, prompt=4, output=20):
    return [bench.add([len(bench.made) + 3] * prompt, output, standing=standing) for _ in range(count)]


@pytest.mark.parametrize("ahead", [HEAVY, LINE])
@pytest.mark.parametrize(("blocks", "seqs"), [(200, 4), (13, 16)], ids=["slots", "kv"])
def test_a_light_key_starts_at_once_though_another_holds_the_whole_batch(ahead, blocks, seqs):
    bench = Bench(blocks, seqs=seqs, budget=32)
    flood(bench, ahead, 2000, prompt=9, output=15)
    run(bench, 3)
    assert steps_until_a_token(bench, bench.add([1] * 6, 4, standing=LIGHT)) == 1


def test_a_light_key_does_not_wait_for_another_keys_long_prompt():
    bench = Bench(200)
    flood(bench, HEAVY, 3, prompt=200)
    run(bench, 2)
    assert steps_until_a_token(bench, bench.add([1] * 4, 4, standing=LIGHT)) == 1


@pytest.mark.parametrize(("blocks", "seqs"), [(200, 1), (40, 4)], ids=["slot", "kv"])
def test_a_keys_only_request_gives_way_after_a_slice(blocks, seqs):
    bench = Bench(blocks, seqs=seqs, budget=128)
    (long,) = flood(bench, HEAVY, 1, prompt=40, output=110)
    bench.step()
    assert 60 < steps_until_a_token(bench, bench.add([1] * 120, 2, standing=LIGHT)) < 70
    bench.finish()
    assert bench.made[long] == undisturbed([3] * 40, 110)


def test_two_busy_keys_get_equal_tokens_whatever_their_requests_size_and_seldom_preempt():
    bench = Bench(400, seqs=8, budget=32)
    small, large = flood(bench, HEAVY, 400, output=4), flood(bench, LIGHT, 100, output=40)
    run(bench, 200)
    served = [
        sum(4 + 2 * len(bench.made[each]) for each in requests if bench.made[each])
        for requests in (small, large)
    ]
    assert served[0] == pytest.approx(served[1], rel=0.15)
    assert bench.scheduler.take_stats().preemptions < 10


def test_a_key_earns_no_credit_while_it_is_away():
    bench = Bench(400, seqs=4, budget=32)
    early = flood(bench, HEAVY, 200, output=4)
    run(bench, 100)
    before, late = made_by(bench, early), flood(bench, LIGHT, 200, output=4)
    run(bench, 40)
    assert made_by(bench, early) - before == pytest.approx(made_by(bench, late), rel=0.15)


def test_priority_orders_a_keys_own_requests_and_takes_nothing_from_another_key():
    bench = Bench(100, seqs=1)
    own = {rank: bench.add([1] * 4, 1, standing=Standing("heavy", rank)) for rank in (5, -9, 0, -7)}
    other = bench.add([2] * 4, 1, standing=Standing("light", 99))
    bench.finish()
    assert list(bench.finishes) == [own[-9], other, own[-7], own[0], own[5]]


def test_when_kv_runs_out_the_lowest_priority_gives_way_though_it_is_the_oldest():
    bench = Bench(5)
    old = bench.add([1, 2, 0], 12, standing=Standing(priority=1))
    bench.step()
    new = bench.add([2, 1, 0], 12)
    while not bench.finishes.get(new):
        bench.step()
    assert len(bench.made[old]) < 12


def test_lines_run_only_in_what_is_left_until_they_are_due_and_then_get_their_keys_share():
    bench = Bench(400, seqs=4, budget=32)
    lines = flood(bench, LINE, 100, output=4)
    run(bench, 2)
    before, chats = made_by(bench, lines), flood(bench, LIGHT, 200, output=4)
    bench.scheduler.queue.promote(99.0)
    run(bench, 40)
    assert made_by(bench, lines) == before > 0
    bench.scheduler.queue.promote(100.0)
    earlier = made_by(bench, chats)
    run(bench, 40)
    assert made_by(bench, lines) - before == pytest.approx(made_by(bench, chats) - earlier, rel=0.15)


def test_a_keys_own_chat_preempts_its_lines_even_when_they_are_due():
    bench = Bench(200, seqs=2)
    flood(bench, LINE, 10)
    bench.scheduler.queue.promote(100.0)
    run(bench, 2)
    assert steps_until_a_token(bench, bench.add([1] * 4, 4, standing=HEAVY)) == 1


@pytest.mark.parametrize("seqs", [1, 4])
def test_due_lines_do_not_starve_behind_their_keys_chats_and_pass_them_one_at_a_time(seqs):
    bench = Bench(200, seqs=seqs, budget=32)
    lines, chats = flood(bench, LINE, 3, output=12), flood(bench, HEAVY, 120, output=2)
    bench.scheduler.queue.promote(100.0)
    while not all(map(bench.finishes.get, lines)):
        assert bench.step()
        assert sum(0 < len(bench.made[line]) < 12 for line in lines) <= 1
    assert 3 * 8 <= sum(bool(bench.finishes.get(chat)) for chat in chats) < len(chats)


def test_lines_that_are_not_due_never_pass_their_keys_chats():
    bench = Bench(200, seqs=1)
    lines, chats = flood(bench, LINE, 3), flood(bench, HEAVY, 30, output=2)
    steps_until_a_token(bench, chats[-1])
    assert made_by(bench, lines) == 0


def test_lines_give_up_the_only_adapter_slot():
    bench = Bench(0)
    bench.scheduler = Scheduler(block_size=4, max_num_seqs=4, adapter_slots=1)
    bench.resize(100)
    for _ in range(2):
        bench.add([1], 20, standing=LINE, adapter="a")
    bench.step()
    assert steps_until_a_token(bench, bench.add([1], 4, standing=LIGHT, adapter="b")) == 1


STANDINGS = st.builds(Standing, st.sampled_from("abc"), st.integers(0, 1), st.sampled_from([None, 5.0, 1e9]))


@settings(max_examples=40)
@given(
    st.lists(st.tuples(STANDINGS, st.integers(1, 14), st.integers(1, 10), st.integers(0, 30)), max_size=14),
    st.sampled_from([0, 6]),
)
def test_no_mix_of_keys_lines_and_pauses_changes_an_answer(requests, host):
    bench, expected = Bench(9, seqs=3, host=host), {}
    for now, (standing, length, count, blocks) in enumerate(requests):
        prompt = [now % 3] * length
        expected[bench.add(prompt, count, standing=standing)] = undisturbed(prompt, count)
        bench.scheduler.queue.promote(now)
        bench.resize(blocks)
        run(bench, 2)
    bench.resize(9)
    bench.finish()
    assert bench.made == expected
    assert bench.scheduler.idle
    assert not bench.scheduler.queue.places


def texts_of_keys(queue, steps):
    return [{number // 1000 for number in take_step(queue)[1]} for _ in range(steps)]


def test_a_pooling_models_steps_are_shared_by_key_however_many_requests_each_has():
    queue = queue_with()
    for number in range(1, 200):
        queue.add(request(number, [10] * 4, standing=HEAVY))
    take_step(queue)
    queue.add(request(0, [10] * 100, standing=LIGHT))
    assert texts_of_keys(queue, 20).count({0}) == 10


def test_a_pooling_model_goes_by_priority_and_leaves_lines_for_last():
    queue = queue_with()
    for number, standing in enumerate([LINE, Standing("heavy", 1), HEAVY]):
        queue.add(request(number, [10] * 5, standing=standing))
    assert texts_of_keys(queue, 6) == [{2}, {2}, {1}, {1}, {0}, {0}]


def test_many_keys_queries_share_one_step():
    queue = queue_with()
    for number in range(4):
        queue.add(request(number, [10], standing=Standing(str(number))))
    assert texts_of_keys(queue, 1) == [{0, 1, 2, 3}]
