"""Copies of KV blocks, merged into runs."""

from hypothesis import given
from hypothesis import strategies as st

from hotseat_engine.scheduler.batch import BlockCopy
from hotseat_engine.worker.execution.block_runs import block_runs

BLOCKS = 12
COPIES = st.builds(
    lambda kind, source, target, count: [BlockCopy(kind, source + i, target + i) for i in range(count)],
    st.sampled_from(["offload", "restore", "shift"]),
    st.integers(0, BLOCKS - 3),
    st.integers(0, BLOCKS - 3),
    st.integers(1, 3),
)


def after(runs):
    device, host = list(range(BLOCKS)), list(range(BLOCKS, 2 * BLOCKS))
    ends = {"offload": (device, host), "restore": (host, device), "shift": (device, device)}
    for (kind, source, target), count in runs:
        assert kind != "shift" or count == 1 or abs(source - target) >= count, "a copy overlaps itself"
        ends[kind][1][target : target + count] = ends[kind][0][source : source + count]
    return device, host


@given(st.lists(COPIES, max_size=6))
def test_the_runs_leave_what_the_copies_would_one_by_one(groups):
    copies = [copy for group in groups for copy in group]
    assert after(block_runs(copies)) == after((copy, 1) for copy in copies)


def test_adjacent_blocks_become_one_copy_in_whatever_order_they_come():
    copies = [BlockCopy("offload", block, block + 5) for block in (*range(300, 0, -1), 400)]
    assert list(block_runs(copies)) == [(("offload", 1, 6), 300), (("offload", 400, 405), 1)]
