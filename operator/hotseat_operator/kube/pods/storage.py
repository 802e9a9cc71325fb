"""The volumes that a model's Pods need: its namespace's cache, and the nodes that can reach them."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import quote

from hotseat_engine.contract import DeviceKind, ModelSize, Problem, keeps_image_on_disk
from hotseat_operator.api.engine_flags import adapter_claims, claim_of
from hotseat_operator.api.model_deployment import ModelDeployment, Requirement
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.settings import Settings
from hotseat_operator.kube.runtime.client import CLAIMS, VOLUMES, ApiError, Client, Object, quantity

CACHE_CLAIM = "hotseat-model-cache"
_KNOWN_SECONDS = 60.0
# Tokenizers, compiled kernels and logs.
_SMALL_FILES = 256 * 2**20


@dataclass(frozen=True)
class Reach:
    """Where a bound claim can be mounted."""

    claim: str
    # The volume's node selector terms, of which one must hold. None means anywhere.
    terms: list[Object] | None
    # It cannot be attached to two nodes at once.
    one_node: bool

    @property
    def problem(self) -> Problem:
        """What to say if it includes no node with a GPU for the model."""
        cause = f"the volume of claim {self.claim} cannot be mounted on any node that has a GPU for it"
        return Problem("VolumeOutOfReach", f"{cause}. Use a volume that those nodes can reach.")

    def includes(self, node: Object) -> bool:
        return self.terms is None or any(_matches(term, node["metadata"]) for term in self.terms)


def uses_cache(model: ModelDeployment, settings: Settings) -> bool:
    return settings.model_cache.enabled and not model.spec.model.startswith(("pvc://", "file://", "/"))


def disk_needed(model: ModelDeployment, settings: Settings, size: ModelSize, kind: DeviceKind) -> int:
    """Returns the bytes that an engine keeps in its emptyDir, or 0 if its download's size is unknown."""
    if size.download_bytes is None:
        return 0
    downloads = 0 if uses_cache(model, settings) else size.download_bytes
    on_disk = keeps_image_on_disk(kind, model.spec.sharing.sleep_level)
    return downloads + on_disk * model.spec.gpu.count * size.on(kind).weights + _SMALL_FILES


def claims_in(pod: Object) -> list[str]:
    """Returns the claims that a Pod or a Pod template mounts."""
    volumes = (pod.get("spec") or {}).get("volumes") or []
    claims = (volume.get("persistentVolumeClaim") for volume in volumes)
    return [str(claim.get("claimName")) for claim in claims if isinstance(claim, dict)]


class Storage:
    """Creates each namespace's cache claim, and briefly remembers where each claim can be mounted."""

    def __init__(self, client: Client, settings: Settings) -> None:
        self._client = client
        self._settings = settings
        self._known: dict[tuple[str, str], tuple[Reach, float]] = {}

    async def prepare(self, model: ModelDeployment) -> list[Reach]:
        """Makes the cache's claim if it is missing. A claim that is not bound yet limits nothing."""
        namespace, cache = model.metadata.namespace, uses_cache(model, self._settings)
        names = [claim_of(model.spec), cache and CACHE_CLAIM, *claims_in(model.spec.pod_template)]
        reaches = [
            await self._reach(namespace, name, ours=cache and name == CACHE_CLAIM) for name in names if name
        ]
        return [reach for reach in reaches if reach]

    async def for_adapters(
        self, model: ModelDeployment, nodes: list[Object]
    ) -> tuple[list[Reach], dict[str, Problem]]:
        """Returns the adapters' claims that one of `nodes` can mount together, and the others' faults.

        A Pod that named one of the others would never start, and so one adapter would stop its model.
        """
        namespace, reaches, unusable = model.metadata.namespace, [], {}
        for name in adapter_claims(model.spec):
            reach = await self._reach(namespace, name, ours=False)
            left = [node for node in nodes if reach and reach.includes(node)]
            if reach is None:
                cause = f"namespace {namespace} has no claim {name} that is bound to a volume"
                unusable[name] = Problem("VolumeNotFound", f"{cause}. Check the name, or make the claim.")
            elif nodes and not left:
                unusable[name] = reach.problem
            else:
                reaches.append(reach)
                nodes = left
        return reaches, unusable

    async def cache_size(self, model: ModelDeployment, pods: Iterable[Object]) -> int | None:
        """Returns the size that a new engine trims the cache to, which is what the claim asks for.

        An engine of an earlier release does not mark what it uses, so nothing is trimmed beside one of `pods`
        that has another image.
        """
        if not uses_cache(model, self._settings):
            return None
        namespace = model.metadata.namespace
        users = (
            pod for pod in pods if pod["metadata"]["namespace"] == namespace and CACHE_CLAIM in claims_in(pod)
        )
        if any(
            all(each["image"] != self._settings.images.engine for each in pod["spec"]["containers"])
            for pod in users
        ):
            return None
        claim = await self._client.get(CLAIMS, namespace, CACHE_CLAIM)
        return quantity(claim["spec"]["resources"]["requests"]["storage"]) if claim else None

    async def _reach(self, namespace: str, name: str, *, ours: bool) -> Reach | None:
        now = time.monotonic()
        if (known := self._known.get((namespace, name))) and known[1] > now:
            return known[0]
        claim = await self._client.get(CLAIMS, namespace, quote(name, safe=""))
        if claim is None and ours:
            await self._make_cache(namespace)
        bound = claim and claim["spec"].get("volumeName")
        if not bound or not (volume := await self._client.get(VOLUMES, None, bound)):
            return None
        spec = volume["spec"]
        reach = Reach(
            name,
            spec.get("nodeAffinity", {}).get("required", {}).get("nodeSelectorTerms"),
            one_node="csi" in spec and not any(mode.endswith("Many") for mode in spec["accessModes"]),
        )
        self._known = {key: each for key, each in self._known.items() if each[1] > now}
        self._known[namespace, name] = (reach, now + _KNOWN_SECONDS)
        return reach

    async def _make_cache(self, namespace: str) -> None:
        """The claim has no owner, so that downloads outlive the models, and Hotseat too."""
        cache = self._settings.model_cache
        spec = {
            "accessModes": [cache.access_mode],
            "storageClassName": cache.storage_class_name,
            "resources": {"requests": {"storage": cache.size}},
        }
        metadata = {"namespace": namespace, "name": CACHE_CLAIM, "labels": {labels.ROLE: "cache"}}
        try:
            await self._client.create(CLAIMS, {"metadata": metadata, "spec": spec})
        except ApiError as error:
            if error.status != 409:
                raise


def _matches(term: Object, node: Object) -> bool:
    """Whether a node selector term holds. Gt and Lt are left to the scheduler."""
    checks = [(each, node.get("labels", {})) for each in term.get("matchExpressions", [])]
    checks += [(each, {"metadata.name": node["name"]}) for each in term.get("matchFields", [])]
    return all(
        each["operator"] in ("Gt", "Lt") or Requirement.model_validate(each).matches(facts)
        for each, facts in checks
    )
