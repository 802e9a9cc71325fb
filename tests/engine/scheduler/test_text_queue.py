"""Which texts a pooling model's steps hold. A text's only token value is its number, and so is its row."""

import math
from collections import defaultdict

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hotseat_engine.front.outputs.row_stream import pack_texts
from hotseat_engine.ipc.messages import Pool
from hotseat_engine.scheduler.text_queue import TextQueue

LAYERS = 6


def queue_with(*jobs):
    queue = TextQueue(layers=LAYERS, max_texts=8, attention_span=100)
    for request_id, lengths in enumerate(jobs):
        queue.add(request(request_id, lengths))
    return queue


def request(request_id, lengths, **fields):
    texts = [[1000 * request_id + index] * length for index, length in enumerate(lengths)]
    return Pool(request_id, pack_texts(texts), **fields)


def take_step(queue, max_work=math.inf):
    """Returns the step, the numbers of its texts, and the results."""
    step = queue.schedule(40, max_work)
    batch = step.pack()
    numbers = np.frombuffer(batch.tokens, np.int32)[np.cumsum(batch.lengths) - 1]
    results = queue.record(step, numbers.tobytes() if step.layers.stop == LAYERS else b"")
    return step, numbers.tolist(), results


@given(
    st.lists(st.lists(st.integers(1, 90), min_size=1, max_size=12), min_size=1, max_size=5),
    st.lists(st.floats(1, 200), min_size=1, max_size=4),
)
def test_each_text_passes_each_layer_once_and_no_step_passes_its_limits(jobs, limits):
    queue, rows, passed, steps = queue_with(*jobs), defaultdict(list), defaultdict(list), 0
    while queue:
        max_work, steps = limits[steps % len(limits)], steps + 1
        step, numbers, results = take_step(queue, max_work=max_work)
        assert len(numbers) <= 8
        assert step.tokens <= 40 or len(numbers) == 1
        assert step.work <= max_work + 1e-6 or (len(numbers), len(step.layers)) == (1, 1)
        for number in numbers:
            passed[number] += step.layers
        # The model keeps the hidden states of only one text.
        assert sum(len(layers) < LAYERS for layers in passed.values()) <= 1
        for result in results:
            rows[result.request_id] += np.frombuffer(result.rows, np.int32).tolist()
            assert len(result.rows) == 4 * result.count
    assert rows == {job: [1000 * job + text for text in range(len(jobs[job]))] for job in range(len(jobs))}
    assert all(layers == list(range(LAYERS)) for layers in passed.values())


def test_a_step_joins_the_texts_of_several_requests_with_their_types_and_prompts():
    queue = queue_with()
    queue.add(Pool(0, pack_texts([[5], [6, 7]], unpooled=1)))
    queue.add(Pool(1, pack_texts([[1], [2, 3, 4], [8, 9]], [[0], [0, 1, 1], [0, 1]]), first=1))
    batch = queue.schedule(40, math.inf).pack()
    assert np.frombuffer(batch.tokens, np.int32).tolist() == [5, 6, 7, 2, 3, 4, 8, 9]
    assert (batch.lengths, batch.unpooled) == ([1, 2, 3, 2], [1, 1, 0, 0])
    assert list(batch.types) == [0, 0, 0, 0, 1, 1, 0, 1]


def test_queries_pass_bulk_jobs_in_a_step_that_holds_only_them():
    queue = queue_with([10] * 500, [10] * 500)
    assert take_step(queue)[1] == [0, 1, 2, 3]
    queue.add(request(2, [7]))
    queue.add(request(3, [5]))
    assert take_step(queue)[1] == [3000, 2000]


def test_a_stream_of_queries_leaves_every_other_step_to_the_oldest_request():
    queue, finished = queue_with([30] * 5), []
    for request_id in range(1, 11):
        queue.add(request(request_id, [25]))
        finished += take_step(queue)[1]
    assert finished[1::2] == [0, 1, 2, 3, 4]


def test_a_query_runs_between_the_layers_of_a_long_text():
    queue = queue_with([120])
    assert take_step(queue)[0].layers == range(2)
    queue.add(request(1, [5]))
    steps = [take_step(queue)[:2] for _ in range(3)]
    assert [(step.layers, numbers) for step, numbers in steps] == [
        (range(LAYERS), [1000]),
        (range(2, 4), [0]),
        (range(4, 6), [0]),
    ]


def test_the_next_long_text_starts_at_the_first_layer_after_an_abort_or_a_failed_step():
    queue = queue_with([120], [120])
    take_step(queue)
    queue.remove(0)
    assert take_step(queue)[0].layers == range(2)
    queue.rewind(queue.schedule(40, math.inf))
    assert take_step(queue)[0].layers == range(2)


def test_a_suspect_runs_a_text_at_a_time_and_alone_until_it_is_cleared():
    queue = queue_with([2] * 10)
    queue.add(request(1, [5] * 7, first=1, isolate_until=3))
    steps = [take_step(queue)[1] for _ in range(4)]
    assert steps == [list(range(8)), [8, 9], [1001], [1002]]
    assert take_step(queue)[1] == [1003, 1004, 1005, 1006]
