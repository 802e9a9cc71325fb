"""An embedder that runs alone, under vLLM's sleep routes."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.pooling_models import write_embedder
from tests.processes import engine_alone

pytestmark = pytest.mark.long
BODY = {"model": "m", "input": ["one", "two " * 100]}


def test_a_request_waits_through_each_kind_of_sleep_and_counts_once(tmp_path):
    model = write_embedder(tmp_path / "model")
    with (
        engine_alone(tmp_path, model, "--device=cpu:64Mi", "--enable-sleep-mode") as engine,
        ThreadPoolExecutor() as pool,
    ):

        def embeddings():
            return json.loads(engine.http("/v1/embeddings", BODY)[1])["data"]

        expected, awake = embeddings(), engine.metric("hotseat_held_bytes")
        for level in (1, 2):
            assert engine.http(f"/sleep?level={level}", b"")[0] == 200
            assert engine.metric("hotseat_held_bytes") == 4096
            held = pool.submit(embeddings)
            engine.wait_until(lambda: engine.metric("vllm:num_requests_waiting") == 1)
            assert engine.http("/wake_up?tags=weights", b"")[0] == 200
            assert (engine.metric("hotseat_state", state="Dozing"), held.done()) == (1, False)
            assert engine.http("/wake_up?tags=kv_cache", b"")[0] == 200
            assert (held.result(), engine.metric("hotseat_held_bytes")) == (expected, awake)
        tokens = 3 * (5 + 402)
        assert (
            engine.metric("vllm:prompt_tokens_total")
            == engine.metric("hotseat_computed_tokens_total")
            == tokens
        )
        assert engine.metric("vllm:request_success_total") == 3
