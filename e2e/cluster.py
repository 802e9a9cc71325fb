"""The cluster under test, as the tests drive it: through kubectl and helm, always with a named context."""

import json
import os
import re
import secrets
import shlex
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import pytest

from e2e.models import CLAIM, ModelVolume
from e2e.reader import Reader

Manifest = dict[str, Any]
T = TypeVar("T")
REQUIRED = ["E2E_KUBECONFIG", "E2E_CONTEXT", "E2E_OPERATOR_IMAGE", "E2E_ENGINE_IMAGE"]


class CommandFailed(Exception):
    """kubectl or helm exited with an error. The message holds what it printed."""


@dataclass(frozen=True)
class Images:
    operator: str
    engine: str
    standin_engine: str | None  # only the harness's own cluster has one


@dataclass(frozen=True)
class PortForward:
    process: subprocess.Popen[bytes]
    url: str


@dataclass
class Cluster:
    kubeconfig: Path
    context: str
    images: Images
    models: ModelVolume
    state: Path | None  # the harness's folder for this cluster; None for an outside one
    scratch: Path
    release: tuple[dict[str, Any], Path] | None = None  # the values and the chart of the installed Hotseat
    _forwards: dict[tuple[str, str], PortForward] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        self._reader = Reader(self.kubectl_command(), self.scratch)

    @classmethod
    def from_environment(cls, scratch: Path) -> "Cluster":
        kubeconfig, context, operator, engine = (os.environ[name] for name in REQUIRED)
        state = Path(os.environ["E2E_STATE"]) if os.environ.get("E2E_STATE") else None
        return cls(
            kubeconfig=Path(kubeconfig).resolve(),
            context=context,
            images=Images(operator, engine, os.environ.get("E2E_STANDIN_ENGINE_IMAGE")),
            models=ModelVolume(
                os.environ.get("E2E_MODELS_PATH") or None, state / "models" if state else None
            ),
            state=state,
            scratch=scratch,
        )

    @property
    def is_outside(self) -> bool:
        return self.state is None

    def kubectl_command(self, *args: str | Path) -> list[str | Path]:
        return ["kubectl", "--kubeconfig", self.kubeconfig, "--context", self.context, *args]

    def kubectl(self, *args: str | Path, input: str | None = None, check: bool = True) -> str:
        """Standard output. With `check=False`, a failure adds its standard error instead of raising."""
        return _run(self.kubectl_command(*args), input, check)

    def helm(self, *args: str | Path, check: bool = True) -> str:
        return _run(
            ["helm", "--kubeconfig", self.kubeconfig, "--kube-context", self.context, *args], None, check
        )

    def get(
        self, kind: str, name: str | None = None, namespace: str | None = None, selector: str | None = None
    ) -> Manifest:
        """One object, or a list with `items`. A list without a namespace spans them all."""
        if found := self._reader.get(kind, name, namespace, selector):
            return found
        scope = ["--all-namespaces"] if name is None and namespace is None else _in(namespace)
        which = ([name] if name else []) + (["--selector", selector] if selector else [])
        return json.loads(self.kubectl("get", kind, *which, *scope, "--output", "json"))

    def apply(self, manifest: Manifest | list[Manifest] | str, namespace: str | None = None) -> str:
        if not isinstance(manifest, str):
            items = manifest if isinstance(manifest, list) else [manifest]
            manifest = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        return self.kubectl("apply", "--filename", "-", *_in(namespace), input=manifest)

    @staticmethod
    def wait_for(predicate: Callable[[], T | None], timeout: float = 60, what: str = "a condition") -> T:
        """The predicate's first true value. A missing object or field counts as not yet."""
        deadline = time.monotonic() + timeout
        while True:
            last: object
            try:
                if last := predicate():
                    # The gateway and the Events follow a change a moment behind a poll.
                    time.sleep(0.1)
                    return last
            except (CommandFailed, LookupError) as error:
                last = error
            if time.monotonic() > deadline:
                raise TimeoutError(f"waited {timeout:g} s for {what}; last saw {last!r}")
            time.sleep(0.3)

    @contextmanager
    def namespace(self, prefix: str = "e2e") -> Iterator[str]:
        """A new namespace that Pods can start in at once. Its deletion is begun on exit, not awaited."""
        name = f"{prefix}-{secrets.token_hex(3)}"
        self.kubectl("create", "namespace", name)
        try:
            self.wait_for(lambda: self.get("serviceaccount", "default", name), what="the default account")
            yield name
        finally:
            self.kubectl("delete", "namespace", name, "--wait=false", "--ignore-not-found")

    def service_url(self, namespace: str, name: str) -> str:
        """The URL of a Service's port 80. On an outside cluster it lasts as long as one Pod behind it."""
        if not self.is_outside:
            return f"http://{self.get('service', name, namespace)['spec']['clusterIP']}"
        forward = self._forwards.get((namespace, name))
        if forward is None or forward.process.poll() is not None:
            forward = self.wait_for(lambda: self._forward(namespace, name), what=f"a Pod behind {name}")
            self._forwards[namespace, name] = forward
        return forward.url

    def give_models(self, namespace: str) -> None:
        """Makes the claim `models` in the namespace. Skips the test where the nodes have no models folder."""
        if self.models.node_path is None:
            pytest.skip("needs a models folder on the nodes (E2E_MODELS_PATH)")
        self.apply(self.models.manifests(self.get("namespace", namespace)), namespace)
        self.wait_for(
            lambda: self.get("pvc", CLAIM, namespace)["status"]["phase"] == "Bound", what="the claim to bind"
        )

    def model_ref(self, namespace: str, model: str) -> str:
        """What `spec.model` says for a model, in a namespace that this call prepares for it."""
        if self.models.node_path is not None:
            self.give_models(namespace)
        return self.models.ref(model)

    def close(self) -> None:
        self._reader.close()
        for forward in self._forwards.values():
            forward.process.kill()
            forward.process.wait()

    def _forward(self, namespace: str, name: str) -> PortForward:
        command = self.kubectl_command(
            "port-forward", f"service/{name}", ":80", "--address=127.0.0.1", *_in(namespace)
        )
        log = self.scratch / f"port-forward-{namespace}-{name}.log"
        with log.open("w") as output:  # a pipe would fill: kubectl prints a line for each connection
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        deadline = time.monotonic() + 30
        while process.poll() is None and time.monotonic() < deadline:
            if listening := re.search(r"Forwarding from (\S+) ->", log.read_text()):
                return PortForward(process, f"http://{listening[1]}")
            time.sleep(0.05)
        process.kill()
        process.wait()
        raise CommandFailed(f"port-forward to {namespace}/{name} failed: {log.read_text()}")


def _in(namespace: str | None) -> list[str]:
    return ["--namespace", namespace] if namespace else []


def _run(command: list[str | Path], input: str | None, check: bool) -> str:
    # Collecting garbage is a third of a short Go program's work.
    environment = os.environ | {"GOGC": "off", "GOMEMLIMIT": "512MiB"}
    result = subprocess.run(command, input=input or "", capture_output=True, text=True, env=environment)
    if result.returncode == 0:
        return result.stdout
    if check:
        raise CommandFailed(f"{shlex.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result.stdout + result.stderr
