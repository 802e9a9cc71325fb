"""Servers whose log is not read, and whose terminal closes. None of them has a model to load."""

import contextlib
import json
import os
import signal
import subprocess

import pytest

from tests.operator.local.machines import write
from tests.operator.resources import manifest
from tests.processes import BIN, Server, free_port, wait_for


def up(folder):
    return [BIN / "hotseat", "up", "-v", "--device=cpu:1Mi", "-f", write(folder, manifest(replicas=0))]


def engine(folder):
    return [
        BIN / "hotseat-engine",
        "serve",
        folder / "absent",
        "--device=cpu:1Mi",
        f"--control-port={free_port()}",
    ]


@contextlib.contextmanager
def started(command, folder, output):
    port = free_port()
    command = [*command, f"--port={port}", f"--state-dir={folder / 'state'}"]
    environment = os.environ | {"HOTSEAT_CONTROL_DIGEST": "0" * 64}
    with subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=environment) as process:
        try:
            server = Server(process, f"http://127.0.0.1:{port}", folder / "log")
            wait_for(lambda: process.poll() is not None or server.http("/metrics"))
            yield server
        finally:
            process.kill()


def fill_the_log(server):
    """Each request gets a line, and together they are more than a pipe holds."""
    statuses = {server.http("/absent", {}, **{"X-Request-Id": "x" * 128})[0] for _ in range(400)}
    assert statuses == {404}


@pytest.mark.parametrize("command", [up, engine])
def test_a_server_outlasts_a_reader_that_sleeps_and_then_ends_and_sighup_ends_it_in_order(tmp_path, command):
    with started(command(tmp_path), tmp_path, subprocess.PIPE) as server:
        fill_the_log(server)
        server.process.stdout.close()
        assert server.http("/absent", {})[0] == 404
        server.process.send_signal(signal.SIGHUP)
        assert server.process.wait(60) == 0


def test_up_serves_with_its_log_on_a_full_disk_and_under_nohup_ignores_sighup(tmp_path):
    with (
        os.fdopen(os.open("/dev/full", os.O_WRONLY), "w") as full,
        started(["nohup", *up(tmp_path)], tmp_path, full) as server,
    ):
        wait_for(lambda: json.loads(server.http("/status")[1])["models"][0]["reason"])
        server.process.send_signal(signal.SIGHUP)
        assert {server.http("/absent", {})[0] for _ in range(100)} == {404}
        server.process.terminate()
        assert server.process.wait(60) == 0
