"""What a recording of CPU kernels replays, and what it refuses to."""

import pytest
import torch

from hotseat_kernels.cpu.gate import gate
from hotseat_kernels.cpu.replay import record


def numbers(seed):
    return torch.randn(16, 64, generator=torch.Generator().manual_seed(seed)).bfloat16()


def test_kernels_and_torchs_arithmetic_are_replayed_in_order_on_new_numbers():
    x = numbers(0)

    def function():
        early = gate(x + 1, "silu")
        # These have the size of `early`, which must keep its buffer while they take turns with theirs.
        late = [gate(x, "gelu").mul_(2).sin() for _ in range(3)][-1]
        return gate(gate(x, "relu").add_(late).add_(early), "silu")

    _, replay = record(function)
    for seed in (1, 2):
        x.copy_(numbers(seed))
        assert torch.equal(replay(), function())


def test_layers_share_their_buffers_also_where_torch_multiplies():
    x, weight = numbers(0), numbers(1).view(64, 16) / 4

    def function():
        out = x
        for _ in range(50):
            out = torch.nn.functional.linear(gate(out, "silu")[:, 16:], weight).add_(x).sin()
        return out

    _, replay = record(function)
    assert len({tensor.data_ptr() for tensor in replay.tensors} - {x.data_ptr()}) == 4
    x.copy_(numbers(2))
    assert torch.equal(replay(), function())


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x * x[0, 0].item(),
        lambda x: x * x.tolist()[0][0],
        lambda x: x * (2 if x[0, 0] > 0 else 3),
        lambda x: x[x[:, 0] > 0],
        lambda x: x.T.contiguous(),
    ],
    ids=["item", "tolist", "branch", "mask", "copy"],
)
def test_work_that_may_depend_on_the_numbers_is_done_but_not_recorded(read):
    x = numbers(0)
    result, replay = record(lambda: gate(read(x), "silu"))
    assert replay is None
    assert torch.equal(result, gate(read(x), "silu"))
