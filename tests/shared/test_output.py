import os
import pty
import re
import socket
import subprocess
import sys

import pytest

LINES = 5000
# It writes 5 MB, in each of the ways that a server's processes have, and ends when its input does.
SERVER = f"""
import logging, os, subprocess, sys
from hotseat_shared import logs
from hotseat_shared import output

logs.configure(text="%(message)s")
output.unblock_output()
for number in range({LINES}):
    line = f"{{number}} {{'x' * 1000}}"
    [print, logging.warning, lambda line: os.write(2, line.encode() + b"\\n")][number % 3](line)
subprocess.run(["seq", "50000"], check=True)
os.write(int(sys.argv[1]), b"served")
sys.stdin.read()
print("the end \\udcff")
"""


def served(target):
    """Starts the server with this output, and returns once it has got past all that it writes."""
    reading, writing = os.pipe()
    command = [sys.executable, "-c", SERVER, str(writing)]
    server = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=target, stderr=target, pass_fds=[writing]
    )
    os.close(writing)
    os.close(target)
    with os.fdopen(reading, "rb") as news:
        assert news.read(6) == b"served"
    return server


def end(server):
    server.stdin.close()
    return server.wait(60)


def sockets():
    return [each.detach() for each in socket.socketpair()]


def pipe_that_never_waits():
    return os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)


@pytest.mark.parametrize("channel", [os.pipe, sockets, pty.openpty])
def test_a_server_outlives_its_reader(channel):
    ours, theirs = channel()
    os.close(ours)
    assert end(served(theirs)) == 0


def test_a_server_outlives_a_full_disk():
    assert end(served(os.open("/dev/full", os.O_WRONLY))) == 0


def test_a_server_outlives_a_file_that_may_not_grow(tmp_path):
    code = "from hotseat_shared import output; output.unblock_output(); print('x' * 9999); print('more')"
    with (tmp_path / "log").open("w") as file:
        ended = subprocess.run(["prlimit", "--fsize=10", sys.executable, "-Bc", code], stdout=file)
    assert (ended.returncode, (tmp_path / "log").read_text()) == (0, "x" * 10)


def test_a_server_serves_and_ends_while_its_terminal_is_not_read():
    ours, theirs = pty.openpty()
    assert end(served(theirs)) == 0
    os.close(ours)


@pytest.mark.parametrize("channel", [os.pipe, pipe_that_never_waits])
def test_a_reader_that_comes_back_gets_the_backlog_in_order_and_learns_what_it_missed(channel):
    ours, theirs = channel()
    os.set_blocking(ours, True)
    server, numbers = served(theirs), []
    with os.fdopen(ours) as output:
        while "dropped" not in (line := output.readline()):
            numbers += re.findall(r"^(\d+) x", line)
        assert numbers[:500] == list(map(str, range(500)))
        assert int(re.search(r"dropped (\d+) lines", line)[1]) > LINES
        assert end(server) == 0
        assert output.read().endswith("the end \\udcff\n")
