"""What passes from rank 0 to the other ranks, and steps that run ahead on all of them."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from hotseat_engine.ipc.messages import SamplingParams
from hotseat_engine.scheduler.batch import ScheduledChunk, WindowTable
from hotseat_engine.scheduler.sequence import block_table
from hotseat_engine.worker.distributed.broadcast import Broadcaster, Forward, Receiver
from tests.asking import ask
from tests.processes import engine_alone
from tests.standins import graphs

SCHEMA = {"name": "answer", "schema": {"type": "array", "items": {"type": "integer"}, "minItems": 9}}


def test_a_steps_tables_reach_the_other_ranks_as_arrays():
    address = f"inproc://{uuid.uuid4()}"
    broadcaster, receiver = Broadcaster(address, 2), Receiver(address, 1)
    blocks, state, window = block_table(range(999)), block_table(), WindowTable(2, block_table([7, 2**40]))
    call = Forward([ScheduledChunk([5], 40, blocks, SamplingParams(), state=state, window=window)], fed=1)
    assert not receiver.poll(0)
    broadcaster.send(call)
    (chunk,) = receiver.receive().chunks
    # An array does not equal a list of the same numbers.
    assert (chunk.blocks, chunk.state, chunk.window) == (blocks, state, window)


def outcomes(engine):
    """Of requests with prompts of several chunks, with penalties and with a grammar, all at once."""

    def outcome(seed):
        settings = [
            {"prompt": "secret " * (3 + 2 * seed)},
            {"frequency_penalty": 1.5},
            {"content": "Count.", "response_format": {"type": "json_schema", "json_schema": SCHEMA}},
        ][seed % 4 % 3]
        try:
            return ask(engine.api, seed, tokens=12, **settings)
        except openai.APIError as error:
            return error.code

    with ThreadPoolExecutor(12) as pool:
        return list(pool.map(outcome, range(12)))


@pytest.mark.long
def test_ranks_that_run_ahead_give_the_same_answers_and_blame_only_a_poison_request(
    tmp_path, tiny_model, saboteur
):
    flags = ["-tp=2", "--device=cpu:64Mi", "--max-num-seqs=4", "--max-num-batched-tokens=16"]
    with engine_alone(tmp_path, tiny_model, *flags, **graphs.environment(saboteur)) as engine:
        expected = outcomes(engine)
        assert not any(isinstance(outcome, str | None) for outcome in expected)
        saboteur.plan(graphs.LATE, {"fed": True, "tokens": 5, "rank": 1}, {"fed": True, "rank": 1})
        assert outcomes(engine) == expected
        assert min(saboteur.struck) > 0, "the other rank was fed tokens, with and without a prompt's chunk"
        saboteur.plan(graphs.LATE, {"seed": 5, "rank": 1, "segfault": True})
        assert outcomes(engine) == [*expected[:5], "poison", *expected[6:]]
