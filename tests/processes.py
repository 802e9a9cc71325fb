"""Real `hotseat` and `hotseat-engine` processes, on loopback."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sysconfig
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

BIN = Path(sysconfig.get_path("scripts"))
ROOT = Path(__file__).parent.parent


def run(program, *args, input=None, **environment):
    command = [BIN / program, *map(str, args)]
    return subprocess.run(
        command, input=input, capture_output=True, text=True, env=os.environ | environment, timeout=120
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for(condition, seconds=120):
    """The condition's first true value. A refused connection counts as not yet."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(urllib.error.URLError, ConnectionError):
            if value := condition():
                return value
        time.sleep(0.05)
    raise TimeoutError(f"waited {seconds} s in vain")


def gone(processes):
    def ended(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(ended, processes))


def workers_of(pid):
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if child.name() == "hotseat-worker" and not gone([child]):
                found.append(child)
    return found


def anonymous_memory(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().partition("RssAnon:")[2].split()[0]) * 1024


def total(metrics, name, **labels):
    """The sum of the samples with this name and these labels. It is polled, so it parses no others."""
    lines = [line for line in metrics.splitlines() if line.startswith((f"{name}{{", f"{name} "))]
    samples = [each for family in text_string_to_metric_families("\n".join(lines)) for each in family.samples]
    return sum(each.value for each in samples if labels.items() <= each.labels.items())


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    log: Path

    @property
    def api(self):
        """It never retries, so that a lost request fails the test."""
        # There is no TLS here, and loading certificates would take 50 ms each time.
        http = openai.DefaultHttpxClient(verify=False)
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=120, http_client=http
        )

    def http(self, path, body=None, **headers):
        """The status and the text. A body is posted as JSON, or as it is if it is bytes."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        try:
            with urllib.request.urlopen(
                urllib.request.Request(self.url + path, data, headers), timeout=120
            ) as answer:
                return answer.status, answer.read().decode()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read().decode()

    def metric(self, name, **labels):
        return total(self.http("/metrics")[1], name, **labels)

    def descendants(self, word=""):
        """Those with this word in their command line."""
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if word in " ".join(child.cmdline()):
                    found.append(child)
        return found

    @property
    def workers(self):
        return workers_of(self.process.pid)

    @property
    def worker(self):
        (only,) = self.workers
        return only

    @property
    def crashes(self):
        """The reason and the rank of each that its log reports."""
        return re.findall(r" ERROR (\w+): (rank \d+|all ranks), ", self.log.read_text())

    def wait_until(self, condition):
        def alive_and():
            assert self.process.poll() is None, self.log.read_text()
            return condition()

        return wait_for(alive_and)


@contextlib.contextmanager
def serving(folder, program, *args, **environment):
    """Starts a server with a port and a state folder of its own, without waiting for it."""
    port = free_port()
    log = folder / f"{program}-{port}.log"
    command = [BIN / program, *map(str, args), f"--port={port}", f"--state-dir={folder / 'state'}"]
    with log.open("a") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | environment)
    try:
        yield Server(process, f"http://127.0.0.1:{port}", log)
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)
        process.kill()
        process.wait()
        print(log.read_text())


@contextlib.contextmanager
def engine_alone(folder, model, *flags, **environment):
    with serving(
        folder, "hotseat-engine", "serve", model, "--served-model-name=m", *flags, **environment
    ) as engine:
        engine.wait_until(lambda: engine.http("/health")[0] == 200)
        yield engine
