"""`hotseat up` with one tiny random model, so that what is measured is everything but the model."""

import contextlib
import io
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil
import yaml

from tests.models import write_tiny_model
from tests.operator.resources import manifest
from tests.processes import Server, serving
from tests.sabotage import Sabotage


@dataclass(frozen=True)
class Tiny:
    gateway: Server
    engine_url: str
    # The gateway's process is `hotseat up` itself, so it includes the arbiter.
    processes: dict[str, psutil.Process]
    saboteur: Sabotage


@contextlib.contextmanager
def tiny(*, length, batch, keys=()):
    """`keys` are lines of keys. The first must reach the model."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        folder = Path(scratch)
        model = write_tiny_model(folder / "model", legible=True, max_position_embeddings=length)
        file, saboteur = folder / "m.yaml", Sabotage(folder)
        flags = [f"--max-num-seqs={batch}", "--step-timeout=120"]
        file.write_text(yaml.safe_dump(manifest(model=str(model), args=flags)))
        arguments = ["up", "-f", file, "--device=cpu:256Mi", *(f"--api-key={line}" for line in keys)]
        up = stack.enter_context(
            serving(folder, "hotseat", *arguments, OMP_NUM_THREADS="1", **saboteur.environment)
        )
        up.wait_until(lambda: "Ready: m" in up.log.read_text())
        headers = {"Authorization": f"Bearer {keys[0].split()[0]}"} if keys else {}
        (replica,) = json.loads(up.http("/status", **headers)[1])["models"][0]["replicas"]
        processes = {"gateway": psutil.Process(up.process.pid), "front": up.descendants("serve")[0]}
        yield Tiny(up, replica["url"], processes | {"worker": up.worker}, saboteur)
        # It prints its log as it ends, which is of use only after an error.
        with contextlib.redirect_stdout(io.StringIO()):
            stack.close()
