"""Runs probe Pods for `hotseat doctor`, and deletes them again."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from hotseat_engine.contract import Problem
from hotseat_operator.api.pod_template import merged
from hotseat_operator.api.views.checks import Check, driver_check
from hotseat_operator.kube.gpu_access import probe
from hotseat_operator.kube.gpu_access.injection import candidates
from hotseat_operator.kube.gpu_access.nodes import agent_advice, platform_advice
from hotseat_operator.kube.gpu_access.reservation import reservation_spec, reserved_uuid, uuids_in
from hotseat_operator.kube.objects.pod_parts import NO_SIDECAR
from hotseat_operator.kube.objects.pod_status import trouble, unschedulable_for
from hotseat_operator.kube.objects.settings import Settings
from hotseat_operator.kube.runtime.client import PODS, ApiError, Client, Object

T = TypeVar("T")

# The CUDA version of the torch in the engine's image.
_CUDA = 13
_POLL_SECONDS = 0.3
# An image that is not Hotseat's names no user of its own.
_NOBODY = {"spec": {"securityContext": {"runAsUser": 65532}}}


class _Stuck(Exception):
    """A Pod was refused, or did not get to its answer."""


class Prober:
    """Runs the doctor's probe Pods, and deletes each one afterwards. Read `gpu_access/probe.py` next."""

    def __init__(self, client: Client, settings: Settings, runtime_class: str) -> None:
        self._client = client
        self._settings = settings
        self._runtime_class = runtime_class
        self._ways = candidates(settings.gpu, runtime_class)

    async def probe(self, node: Object, uuid: str, *, as_agent_too: bool = False) -> list[Check]:
        """Checks whether a Pod gets this GPU as an engine would, and which driver it finds."""
        name = node["metadata"]["name"]
        pod = probe.probe_pod(self._settings, name, uuid, self._ways)
        if as_agent_too:
            pod = merged(merged(pod, probe.asking_for_all(self._settings)), _NOBODY)
        try:
            async with self._running(pod) as until:
                finding = await until(lambda pod: probe.read_probe(pod, node, uuid, self._ways))
                every = await until(lambda pod: probe.output_of(pod, probe.ALL)) if as_agent_too else None
        except _Stuck as error:
            return [Check.failed("probe", f"on node {name}, {error}")]
        if isinstance(finding, Problem):
            return [Check.failed("probe", finding.message)]
        checks = [
            driver_check(f"node {name}", finding.driver, _CUDA, "the engine image's"),
            Check.ok(
                "probe",
                f"a Pod on node {name} got exactly {uuid}, as with gpu.injection={finding.injection.method}",
            ),
        ]
        return checks + ([self._agent_check(node, every)] if every is not None else [])

    async def reserve_and_probe(self, node: Object) -> list[Check]:
        """Probes before an install, holding a GPU for that time as a reservation would."""
        name, settings = node["metadata"]["name"], self._settings
        metadata = {"namespace": settings.namespace, "labels": NO_SIDECAR}
        holder = {"metadata": metadata, "spec": reservation_spec(settings, name, self._runtime_class)}
        try:
            async with self._running(merged(holder, _NOBODY)) as until:
                uuid = await until(reserved_uuid)
                reserved = Check.ok("reservations", f"a Pod on node {name} can hold a GPU")
                return [reserved, *await self.probe(node, uuid, as_agent_too=True)]
        except _Stuck as error:
            if "Insufficient nvidia.com/gpu" in str(error):
                advice = "Hotseat reserves each as it comes free. Free one to have this node probed."
                return [Check.warning("reservations", f"every GPU of node {name} is in use. {advice}")]
            return [
                Check.failed("reservations", f"on node {name}, {error} {platform_advice(node) or ''}".strip())
            ]

    def _agent_check(self, node: Object, said: str) -> Check:
        name, namespace = node["metadata"]["name"], self._settings.namespace
        if uuids := uuids_in(said):
            return Check.ok("agent", f"a Pod on node {name} that asks for every GPU gets {len(uuids)}")
        # The NRI plug-in goes by the namespace, and `default` only stands in for Hotseat's.
        unsure = namespace == "default" and not self._runtime_class
        advice = agent_advice(node, "Hotseat's namespace" if unsure else namespace, self._runtime_class)
        message = f"a Pod in namespace {namespace} that asks for every GPU of node {name} gets none. {advice}"
        return (Check.warning if unsure else Check.failed)("agent", message)

    @contextlib.asynccontextmanager
    async def _running(self, pod: Object) -> AsyncIterator["_Waiter"]:
        pod = merged(pod, {"metadata": {"name": f"hotseat-doctor-{secrets.token_hex(4)}"}})
        # It ends by itself, should this command be killed.
        pod["spec"].setdefault("activeDeadlineSeconds", 3 * probe.DEADLINE_SECONDS)
        try:
            created = await self._client.create(PODS, pod)
        except ApiError as error:
            if error.status not in (400, 403, 422):
                raise
            raise _Stuck(
                f"the API server refused a Pod in namespace {self._settings.namespace}: {error}."
            ) from None
        try:
            yield _Waiter(self._client, created)
        finally:
            await self._client.delete(PODS, created, grace_seconds=1)


class _Waiter:
    """Waits for one Pod to show something, and raises `_Stuck` if it will not."""

    def __init__(self, client: Client, pod: Object) -> None:
        self._client = client
        self._namespace, self._name = pod["metadata"]["namespace"], pod["metadata"]["name"]

    async def __call__(self, read: Callable[[Object], T | None]) -> T:
        """Polls the Pod until `read` returns something other than None."""
        deadline = time.monotonic() + probe.DEADLINE_SECONDS
        while pod := await self._client.get(PODS, self._namespace, self._name):
            problem = trouble(pod)
            if problem and "Image" in problem.reason:
                raise _Stuck(
                    f"its image cannot be pulled: {problem.message}. "
                    "Before an install, name one with --image."
                )
            if (found := read(pod)) is not None:
                return found
            if problem and (unschedulable_for(pod) is not None or pod["spec"]["restartPolicy"] == "Always"):
                raise _Stuck(f"{problem.message.rstrip('.')}.")
            if time.monotonic() > deadline:
                raise _Stuck(
                    f"Pod {self._name} did not start within {probe.DEADLINE_SECONDS} s. Its Events say why; "
                    "the node may lack the handler of its runtime class."
                )
            await asyncio.sleep(_POLL_SECONDS)
        raise _Stuck(f"something deleted Pod {self._name}.")
