"""No client can make an engine hold without bound, or hold up the others. It leaves nothing behind."""

import contextlib
import json
import socket
from pathlib import Path

import openai
import psutil
import pytest

from hotseat_engine.front.grants.booking_files import BookingFile
from tests.asking import ask
from tests.processes import engine_alone, gone, wait_for

# Each chunk repeats the name, so that a short stream overflows every socket buffer.
LONG_NAME = "n" * 50_000


@pytest.fixture(scope="module")
def engine(tmp_path_factory, tiny_model):
    flags = [
        "--device=cpu:64Mi",
        "--max-open-requests=3",
        "--enable-sleep-mode",
        f"--served-model-name={LONG_NAME}",
    ]
    with engine_alone(tmp_path_factory.mktemp("engine"), tiny_model, *flags) as engine:
        yield engine


@contextlib.contextmanager
def posted(engine, body=b"", length=None):
    """A connection that has sent a request, and reads only when told to."""
    with socket.socket() as client:
        client.settimeout(60)
        client.connect(("127.0.0.1", int(engine.url.rpartition(":")[2])))
        head = f"POST /v1/completions HTTP/1.1\r\nHost: m\r\nContent-Length: {length or len(body)}\r\n\r\n"
        client.sendall(head.encode() + body)
        yield client


def test_too_large_a_body_is_refused_before_it_is_sent_and_too_long_a_text_before_it_is_read(engine):
    with posted(engine, length=33 * 2**20) as client:
        assert client.recv(12) == b"HTTP/1.1 413"
    with pytest.raises(openai.BadRequestError, match="30000000 characters"):
        ask(engine.api, 0, prompt="a" * 30_000_000)


def test_a_full_queue_is_a_429_until_there_is_room(engine):
    engine.http("/sleep", b"")
    with contextlib.ExitStack() as clients:
        for _ in range(3):
            clients.enter_context(posted(engine, b'{"prompt": "a"}'))
        wait_for(lambda: engine.metric("vllm:num_requests_waiting") == 3)
        with pytest.raises(openai.RateLimitError) as refusal:
            ask(engine.api, 0)
        assert refusal.value.response.headers["Retry-After"] == "5"
    wait_for(lambda: engine.metric("vllm:num_requests_waiting") == 0)
    engine.http("/wake_up", b"")
    assert ask(engine.api, 0).completion_tokens == 24


def test_a_client_that_stops_reading_stalls_nobody_and_holds_no_kv(engine):
    body = {"model": LONG_NAME, "prompt": "a", "max_tokens": 1000, "ignore_eos": True, "stream": True}
    made = engine.metric("vllm:generation_tokens_total")
    with posted(engine, json.dumps(body).encode()) as client:
        wait_for(lambda: engine.metric("vllm:num_requests_running") == 1)
        assert ask(engine.api, 0).completion_tokens == 24
        wait_for(
            lambda: (
                engine.metric("vllm:num_requests_running") + engine.metric("vllm:kv_cache_usage_perc") == 0
            )
        )
        assert engine.metric("vllm:generation_tokens_total") < made + 500, "the rest has yet to be read"
        with client.makefile("rb") as lines:
            assert b"data: [DONE]\n" in lines


def test_sigkill_leaves_no_process_file_socket_or_shared_memory(engine):
    processes = [psutil.Process(engine.process.pid), *engine.descendants()]
    for process in processes:
        # Each of these would be a name that outlives it.
        assert "/dev/shm" not in Path(f"/proc/{process.pid}/maps").read_text()
        assert "SYSV" not in Path(f"/proc/{process.pid}/maps").read_text()
        assert all(each.laddr[:1] in ("", "@") for each in process.net_connections("unix"))
    engine.worker.suspend()
    engine.process.kill()
    wait_for(lambda: gone(processes), 20)
    state = engine.log.parent / "state"
    # Its share dies with its last thread, and the device's next engine removes that file.
    successor = BookingFile(state / f"cpu-{64 * 2**20}", "next", 64 * 2**20)
    wait_for(lambda: successor.grow(64 * 2**20, 64 * 2**20) is None, 20)
    left = sorted(file.suffix or file.name for file in state.rglob("*") if file.is_file())
    assert left == [".share", "format", "lock"]
