"""How a replica's demand shows the lines of Batch API jobs."""

from types import SimpleNamespace

from hotseat_engine.contract import demand_of
from tests.operator.sizes import footprint


def request(prompt):
    return SimpleNamespace(prompt=prompt, length=prompt, reach=prompt + 2, limit=prompt + 2)


def demand(*kinds):
    return demand_of(footprint(50), *kinds, load=False, waited=0)


def test_an_earlier_operator_finds_lines_among_the_requests_with_all_that_their_turn_needs():
    lines, chats = demand([], [], [request(30)]), demand([request(30)])
    assert (lines.requests, lines.tokens, lines.longest) == (1, chats.tokens, chats.longest)
    assert (lines.interactive, lines.prefill, chats.interactive, chats.lines) == (0, 0, 1, 0)


def test_lines_neither_hasten_a_requests_turn_nor_enlarge_its_floor_until_they_are_due():
    deferred, due = demand([request(4)], [], [request(30)]), demand([request(4)], [request(30)])
    assert (deferred.prefill, deferred.longest, deferred.lines, deferred.due) == (4, 6, 1, 0)
    assert (due.prefill, due.longest, due.lines, due.due) == (4, 32, 1, 1)
