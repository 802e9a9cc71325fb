"""The lines of batches over whole runs."""

import pytest

from hotseat_operator.simulator.outcome import outcome
from hotseat_operator.simulator.replay import replay
from hotseat_operator.simulator.trace import Request, Unusable, read_trace
from tests.operator.simulator.test_replay import longest, scenario, stream

HEADER = "time,model,prompt_tokens,output_tokens,Due seconds\n"


def batch(model, count, due):
    return [Request(0, model, 100, 400, due)] * count


def figures(*streams):
    played = scenario(*streams)
    return outcome(played, replay(played, 1))


def test_a_trace_marks_lines_by_when_they_are_due():
    rows = read_trace(f'{HEADER}0,a,1,1,\n1,a,1,1,3600\n2,a,1,1\n3,a,1,1,"0,5"\n'.encode())
    assert [row.due for row in rows] == [None, 3600, None, 0.5]
    for wrong in ("1h", "-1", '"3,600"', "3.600"):
        with pytest.raises(Unusable, match="line 2: due_seconds is"):
            read_trace(f"{HEADER}0,a,1,1,{wrong}\n".encode())


def test_a_batch_fills_the_gaps_of_a_chat_and_delays_it_only_by_a_wake():
    result = figures(batch("b", 200, due=1e5), stream("a", every=12, until=60))
    assert (result.requests, result.lines) == (5, 200)
    assert result.wait_seconds.max < 2
    assert result.lines_done_seconds < 48


def test_beside_a_chat_that_is_never_idle_a_batch_runs_once_it_is_due_and_the_chat_keeps_its_max_wait():
    chat = stream("a", every=2, until=60)
    assert figures(batch("b", 100, due=1e5), chat).lines_done_seconds > 60
    pressed = figures(batch("b", 100, due=20), chat)
    assert 20 < pressed.lines_done_seconds < 60
    assert pressed.within_max_wait == 1


def test_two_models_with_only_batch_work_swap_once():
    assert figures(batch("a", 100, due=1e5), batch("b", 100, due=1e5)).swaps == 2


def test_a_chat_passes_its_own_models_lines():
    assert longest(replay(scenario(batch("a", 150, due=0), stream("a", every=3, until=9, start=2)), 1)) < 0.5
