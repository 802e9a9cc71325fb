"""Hotseat and its peers on loopback, with SmolLM2-135M in bfloat16. Of two copies, each has room for one."""

import contextlib
import io
import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import yaml

from tests.models import SMOL_135M
from tests.operator.resources import manifest
from tests.processes import Server, free_port, serving

NAMES = ["a", "b"]
LENGTH = 1024
THREADS = len(os.sched_getaffinity(0))
# The model's chat template adds this by itself. Ollama must be told, and would use it on a completion too.
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"


@dataclass(frozen=True)
class Subject:
    server: Server
    # The models that it says could answer without a load or a wake.
    loaded: Callable[[], list[str]]


@contextlib.contextmanager
def side_by_side(starters):
    """Starts each server in a folder of its own. `starters` has pairs of a name and a function below."""
    with contextlib.ExitStack() as stack:
        subjects = {
            name: stack.enter_context(start(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
            for name, start in starters
        }
        # Otherwise their copies of the weights would be written to the disk during the measurement.
        os.sync()
        yield subjects


def _get(server, path):
    return json.loads(server.http(path)[1])


def awake(up):
    models = _get(up, "/status")["models"]
    return [each["name"] for each in models if each["replicas"][0]["state"] in ("Awake", "Dozing")]


@contextlib.contextmanager
def hotseat(folder, names=NAMES, device="cpu:400Mi", **spec):
    """With the context length that the peers get."""
    with hotseat_with(folder, dict.fromkeys(names, {"maxModelLen": LENGTH} | spec), device) as up:
        yield Subject(up, lambda: awake(up))


@contextlib.contextmanager
def hotseat_with(folder, specs, *devices):
    """`specs` has the fields of each model, by its name."""
    file = folder / "models.yaml"
    file.write_text(
        yaml.safe_dump_all(manifest(name, **{"model": SMOL_135M} | spec) for name, spec in specs.items())
    )
    with contextlib.ExitStack() as stack:
        flags = [f"--device={device}" for device in devices or ["cpu:400Mi"]]
        up = stack.enter_context(serving(folder, "hotseat", "up", "-f", file, *flags))
        up.wait_until(
            lambda: [each["ready"] for each in _get(up, "/status")["models"]] == [True] * len(specs)
        )
        yield up
        # It prints its log as it ends, which is of use only after an error.
        with contextlib.redirect_stdout(io.StringIO()):
            stack.close()


@contextlib.contextmanager
def llama_cpp(folder, program, ggufs, more_flags=()):
    models, port = folder / "gguf", free_port()
    models.mkdir()
    for name, gguf in zip(NAMES, ggufs, strict=True):
        (models / f"{name}.gguf").symlink_to(gguf.resolve())
    flags = ["--host", "127.0.0.1", "--port", port, "--models-dir", models, "--models-max", 1]
    flags += ["--ctx-size", LENGTH, "--threads", THREADS, "--offline", *more_flags]

    def loaded():
        return [each["id"] for each in _get(server, "/models")["data"] if each["status"]["value"] == "loaded"]

    with _peer(folder / "llama.log", port, [program, *flags], {"LLAMA_CACHE": str(folder)}) as server:
        yield Subject(server, loaded)


@contextlib.contextmanager
def llama_cpp_alone(folder, program, ggufs, *, slots, threads):
    """One model, and no router in front of it."""
    (gguf,), port = ggufs, free_port()
    flags = ["--host", "127.0.0.1", "--port", port, "--model", gguf, "--alias", NAMES[0], "--offline"]
    flags += ["--parallel", slots, "--ctx-size", slots * LENGTH, "--threads", threads]
    with _peer(folder / "llama.log", port, [program, *flags], {"LLAMA_CACHE": str(folder)}) as server:
        yield Subject(server, lambda: NAMES[:1])


@contextlib.contextmanager
def ollama(folder, program, ggufs, *, chat, slots=1, threads=THREADS):
    port = free_port()
    environment = {"HOME": str(folder), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    environment |= {"OLLAMA_MODELS": str(folder / "ollama"), "OLLAMA_MAX_LOADED_MODELS": "1"}
    environment["OLLAMA_NUM_PARALLEL"] = str(slots)

    def loaded():
        return [each["name"].partition(":")[0] for each in _get(server, "/api/ps")["models"]]

    with _peer(folder / "ollama.log", port, [program, "serve"], environment) as server:
        for name, gguf in zip(NAMES, ggufs, strict=False):
            lines = [f"FROM {gguf.resolve()}", f"SYSTEM {SYSTEM}" if chat else "TEMPLATE {{ .Prompt }}"]
            lines += [f"PARAMETER num_ctx {LENGTH}", f"PARAMETER num_thread {threads}"]
            (folder / "Modelfile").write_text("\n".join(lines))
            command = [program, "create", name, "-f", folder / "Modelfile"]
            subprocess.run(command, env=os.environ | environment, check=True, capture_output=True)
        yield Subject(server, loaded)


@contextlib.contextmanager
def _peer(log, port, command, environment):
    with log.open("w") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=output,
            stderr=output,
            env=os.environ | environment,
            process_group=0,
        )
    try:
        server = Server(process, f"http://127.0.0.1:{port}", log)
        server.wait_until(lambda: server.http("/v1/models")[0] == 200)
        yield server
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
