"""The default pool for KV in host memory."""

import pytest

from hotseat_engine.config import sizing
from hotseat_engine.contract import Footprint, default_host_kv
from tests.engine.worker.inprocess import options_of

MiB, GiB = 2**20, 2**30


def footprint(weights, token_bytes, length=8192, seqs=128, **more):
    return Footprint(0, 0, weights, 16 * token_bytes, 16, 2 * MiB, length, seqs, **more)


@pytest.mark.parametrize(
    ("model", "ranks", "tokens"),
    [
        pytest.param(footprint(257 * MiB, 23040), 1, 65536, id="SmolLM2-135M"),
        pytest.param(footprint(15 * GiB, 2**17, 2**17), 1, 30720, id="Llama 3.1 8B"),
        pytest.param(footprint(600 * MiB, 2**16), 2, 16384, id="a small model on two ranks"),
        pytest.param(footprint(257 * MiB, 23040, 512, 4), 1, 2048, id="a small batch"),
        pytest.param(footprint(GiB, 1024, 512, 4, state_blocks=10), 1, 2048 + 640, id="recurrent state"),
    ],
)
def test_the_default_pool_holds_an_ordinary_batch_within_bounds(model, ranks, tokens):
    assert default_host_kv(model, ranks) == tokens * model.block_bytes // 16


@pytest.mark.parametrize(("flags", "pool"), [([], None), (["0"], 0), (["0.5"], GiB // 2)])
def test_only_the_default_pool_may_be_lowered(tiny_model, flags, pool, monkeypatch):
    given = options_of(tiny_model, *(f"--kv-offloading-size={flag}" for flag in flags))
    size = sizing.model_size(sizing.checkpoint_of(given), given)
    assert size.host_kv_yields == (pool is None)
    assert size.cpu.host_tokens == 65536 if pool is None else size.cpu.host_kv == pool
    monkeypatch.setattr(sizing, "available_memory", lambda: 0)
    assert sizing.fitted(size.cpu, given, 8 * MiB, "cpu").host_kv == (pool or 0)


@pytest.mark.parametrize(
    ("kind", "level", "available", "pool"),
    [("cuda", 1, 64, 4), ("cuda", 1, 20, 1), ("cuda", 1, 18, 0), ("cuda", 2, 8, 3), ("cpu", 1, 22.5, 1)],
)
def test_alone_the_default_pool_takes_half_of_what_is_left(kind, level, available, pool, monkeypatch):
    monkeypatch.setattr(sizing, "available_memory", lambda: int(available * GiB))
    wanted = footprint(16 * GiB, 2**17, host_kv=4 * GiB)
    options = options_of("m", f"--sleep-level={level}")
    assert sizing.fitted(wanted, options, 20 * GiB, kind).host_kv == pool * GiB
