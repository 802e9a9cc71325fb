"""Logits processors and logprobs, which are applied to all of a step's rows together."""

import math

import pytest
import torch
from msgspec.structs import astuple

from hotseat_engine.ipc.messages import Generate, LogitsParams, SamplingParams
from hotseat_engine.scheduler.batch import ScheduledChunk
from hotseat_engine.worker.sampling.adjustments import adjusted
from hotseat_engine.worker.sampling.logits_processor import LogitsProcessor
from hotseat_engine.worker.sampling.pipeline import sample_step
from hotseat_kernels.reference.kernels import REFERENCE
from hotseat_kernels.triton.kernels import TRITON
from tests.standins.counting import counted


def processor(request_id=0, **params):
    """Its prompt is token 1, its answer so far is 2, 2 and 3, and its end is token 8."""
    request = Generate(request_id, [1, 2, 2, 3], 99, frozenset([8]), SamplingParams())
    return LogitsProcessor(request, LogitsParams(1, **params))


def decodes(count, **sampling):
    return [ScheduledChunk([0], 0, [0], SamplingParams(**sampling))] * count


def test_each_row_gets_its_own_bias_then_its_penalties_and_then_its_mask():
    logits = torch.tensor([[1.0, -2, 4, 1, 1, 1, 1, 1, 1]] * 4, dtype=torch.bfloat16)
    processors = [
        processor(bias={2: 2.0, 8: 5.0}, repetition_penalty=2.0, presence_penalty=0.25, min_tokens=9),
        None,
        processor(frequency_penalty=0.5, repetition_penalty=4.0),
        processor(bias={0: 0.001}, min_tokens=9),
    ]
    expected = [
        [1, -4, 2.75, 0.25, 1, 1, 1, 1, -math.inf],
        [1, -2, 4, 1, 1, 1, 1, 1, 1],
        [1, -8, 0, -0.25, 1, 1, 1, 1, 1],
        [1.001, -2, 4, 1, 1, 1, 1, 1, -math.inf],
    ]
    torch.testing.assert_close(adjusted(logits, processors), torch.tensor(expected))
    assert adjusted(logits, [None, processor(logprobs=1)] * 2) is logits


def test_logprobs_are_those_of_the_raw_logits_and_of_the_token_that_was_picked():
    logits = torch.tensor([[0.5, 0.3, 0.2]] * 3).log()
    processors = [processor(7, bias={2: 9.0}, logprobs=2), None, processor(9, logprobs=0)]
    output = sample_step(logits, decodes(3), processors, {}, REFERENCE).finish()
    assert output.tokens == [2, 0, 0]
    own, alternatives = zip(*(astuple(output.scores[request]) for request in (7, 9)), strict=True)
    assert own == pytest.approx([math.log(0.2), math.log(0.5)])
    assert [[token for token, _ in row] for row in alternatives] == [[0, 1], []]


def test_more_rows_with_processors_take_no_more_launches_and_read_nothing_back():
    def launches(rows):
        logits = torch.empty(rows, 128256, dtype=torch.bfloat16, device="meta")
        everything = processor(
            bias={0: 1.0}, presence_penalty=1, repetition_penalty=2, min_tokens=9, logprobs=5
        )
        with counted() as launched:
            sample_step(logits, decodes(rows, temperature=1.0, top_p=0.9), [everything] * rows, {}, TRITON)
        return [launch.name for launch in launched]

    assert launches(256) == launches(1)
