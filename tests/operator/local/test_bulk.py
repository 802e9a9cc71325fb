"""A whole bulk job under `hotseat up`, on a device that holds either the embedder or a chat model."""

import base64
import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.asking import ask
from tests.models import write_tiny_model
from tests.operator.local.machines import states, status, write
from tests.operator.resources import manifest
from tests.pooling_models import write_embedder
from tests.processes import serving

pytestmark = pytest.mark.long
MAX_WAIT = 1
TEXTS = [f"text {number}" + "." * (number % 10) for number in range(100_000)]


def embed(up, texts):
    code, text = up.http("/v1/embeddings", {"model": "embedder", "input": texts, "encoding_format": "base64"})
    assert code == 200, text
    return np.array(
        [np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in json.loads(text)["data"]]
    )


def timed(call):
    began = time.monotonic()
    call()
    return time.monotonic() - began


def test_100000_texts_survive_pauses_and_a_kill_and_keep_no_chat_or_query_waiting(tmp_path):
    # Its table of positions makes it as large as the chat model, at no cost in time.
    embedder = write_embedder(tmp_path / "embedder", inner=256, max_position_embeddings=80_000)
    chat, sharing = write_tiny_model(tmp_path / "chat", inner=16384), {"maxWait": f"{MAX_WAIT}s"}
    file = write(
        tmp_path,
        manifest("chat", model=str(chat), sharing=sharing),
        manifest("embedder", model=str(embedder)),
    )
    with (
        serving(tmp_path, "hotseat", "up", "-f", file, "--device=cpu:20Mi") as up,
        ThreadPoolExecutor() as pool,
    ):
        up.wait_until(lambda: [model["ready"] for model in status(up)["models"]] == [True, True])
        api, expected, waits = up.api, embed(up, TEXTS[::500]), []
        ask(api, 0, model="chat", tokens=1)
        job = pool.submit(embed, up, TEXTS)
        for _ in range(3):
            up.wait_until(lambda: states(up) == {"chat": ["Asleep"], "embedder": ["Awake"]})
            waits.append(timed(lambda: embed(up, ["a query"])))
            waits.append(timed(lambda: ask(api, 0, model="chat", tokens=1)))
        (worker,) = [each for each in up.workers if str(embedder) in " ".join(each.parent().cmdline())]
        assert not job.done()
        worker.kill()
        rows = job.result()
    # A wait is a miss when it passes maxWait by a tenth.
    assert max(waits) <= 1.1 * MAX_WAIT
    assert len(rows) == len(TEXTS)
    np.testing.assert_allclose(rows[::500], expected, atol=1e-5)
