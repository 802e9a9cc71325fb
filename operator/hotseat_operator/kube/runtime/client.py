"""The Kubernetes API as plain dictionaries. The only module that imports the `kubernetes` client."""

import contextlib
import json
import re
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self

import aiohttp
import yaml
from kubernetes import aio
from kubernetes.utils.quantity import parse_quantity

from hotseat_engine.contract import Problem
from hotseat_operator.api.fields import API_VERSION

Object = dict[str, Any]

_TIMEOUT_SECONDS = 15.0
_PAGE = 100
# Much of the client has no annotations.
client: Any = aio.client
config: Any = aio.config


@dataclass(frozen=True)
class Kind:
    api_version: str
    name: str

    @property
    def plural(self) -> str:
        return re.sub("sss$", "sses", re.sub("cys$", "cies", f"{self.name.lower()}s"))

    def path(self, namespace: str | None, name: str | None = None) -> str:
        root = "/apis/" if "/" in self.api_version else "/api/"
        scope = f"/namespaces/{namespace}" if namespace else ""
        return f"{root}{self.api_version}{scope}/{self.plural}" + (f"/{name}" if name else "")

    def path_of(self, body: Object) -> str:
        return self.path(body["metadata"].get("namespace"), body["metadata"]["name"])

    def reference(self, name: str, uid: str) -> Object:
        return {"apiVersion": self.api_version, "kind": self.name, "name": name, "uid": uid}


MODELS = Kind(API_VERSION, "ModelDeployment")
GPUS = Kind(API_VERSION, "SharedGPU")
PODS = Kind("v1", "Pod")
SERVICES = Kind("v1", "Service")
NODES = Kind("v1", "Node")
NAMESPACES = Kind("v1", "Namespace")
EVENTS = Kind("v1", "Event")
LEASES = Kind("coordination.k8s.io/v1", "Lease")
DEPLOYMENTS = Kind("apps/v1", "Deployment")
DAEMON_SETS = Kind("apps/v1", "DaemonSet")
RUNTIME_CLASSES = Kind("node.k8s.io/v1", "RuntimeClass")
SECRETS = Kind("v1", "Secret")
CLAIMS = Kind("v1", "PersistentVolumeClaim")
VOLUMES = Kind("v1", "PersistentVolume")
QUOTAS = Kind("v1", "ResourceQuota")
LIMIT_RANGES = Kind("v1", "LimitRange")
BUDGETS = Kind("policy/v1", "PodDisruptionBudget")
ENDPOINT_SLICES = Kind("discovery.k8s.io/v1", "EndpointSlice")
NETWORK_POLICIES = Kind("networking.k8s.io/v1", "NetworkPolicy")


def lease_time() -> str:
    """Returns the time with exactly six fractional digits, as a Lease requires."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def quantity(value: object, *, scale: int = 1) -> int | None:
    """Reads any of Kubernetes' spellings of a number, times `scale`. Returns None for anything else."""
    try:
        return int(parse_quantity(value) * scale)
    except (ValueError, ArithmeticError):
        return None


class ApiError(Exception):
    """A call has failed. `status` is 0 if no answer came, and a write may then have landed."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def refusal(what: str, error: ApiError, subject: str = "") -> Problem:
    """Turns an error that trying again will not mend into a problem. Any other error is raised."""
    if error.status not in (400, 403, 422):
        raise error
    subject = subject or f"the model's {what}"
    return Problem(f"{what}Refused", f"the API server refused {subject}: {error}"[:1000])


class Client:
    """Owns the connections to one API server. Every failure is an `ApiError`."""

    def __init__(self, configuration: Any, namespace: str = "default") -> None:
        # The namespace of a kubeconfig's context.
        self.namespace = namespace
        self.server: str = configuration.host
        # This is asked before each write, since a leader that was frozen may have been replaced meanwhile.
        self.may_write: Callable[[], bool] = lambda: True
        self._api: Any = client.ApiClient(configuration)

    @classmethod
    def in_cluster(cls) -> Self:
        configuration = client.Configuration()
        config.load_incluster_config(configuration)
        # Otherwise each call looks for a proxy and a .netrc in a thread, which more than doubles its time.
        configuration.client_session_kwargs = {"trust_env": False}
        return cls(configuration)

    @classmethod
    async def from_kubeconfig(cls, kubeconfig: str | None, context: str | None) -> Self:
        configuration = client.Configuration()
        try:
            loader = await config.load_kube_config(kubeconfig, context, configuration, persist_config=False)
        except (config.ConfigException, OSError, TypeError, yaml.YAMLError) as error:
            raise ApiError(0, f"cannot use kubeconfig {kubeconfig or '(the default)'}: {error}") from None
        return cls(configuration, loader.current_context["context"].get("namespace") or "default")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._api.close()

    async def get(self, kind: Kind, namespace: str | None, name: str) -> Object | None:
        try:
            return await self._call("GET", kind.path(namespace, name))
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    async def list(self, kind: Kind, *, namespace: str | None = None, labels: str | None = None) -> Object:
        """Lists in pages, since reading a thousand objects at once would hold up every swap."""
        path, query = kind.path(namespace), {"limit": str(_PAGE), "labelSelector": labels or ""}
        listing = page = await self._call("GET", path, query=query)
        while rest := page["metadata"].get("continue"):
            page = await self._call("GET", path, query=query | {"continue": rest})
            listing["items"] += page["items"]
        return listing

    async def list_in(
        self, kind: Kind, namespaces: Sequence[str], labels: str | None = None
    ) -> Sequence[Object]:
        """Lists the objects in these namespaces, or in all if none is named."""
        scopes: Sequence[str | None] = namespaces or [None]
        listings = [await self.list(kind, namespace=each, labels=labels) for each in scopes]
        return [item for listing in listings for item in listing["items"]]

    async def has_any(self, kind: Kind, namespace: str | None, labels: str) -> bool:
        page = await self._call("GET", kind.path(namespace), query={"limit": "1", "labelSelector": labels})
        return bool(page["items"] or page["metadata"].get("continue"))

    async def pods_on(self, node: str) -> Sequence[Object]:
        """Lists a node's Pods from the API server's cache, which has an index for that."""
        query = {"fieldSelector": f"spec.nodeName={node}", "resourceVersion": "0"}
        pods: Sequence[Object] = (await self._call("GET", PODS.path(None), query=query))["items"]
        return pods

    async def log(self, pod: Object, container: str, *, since: str, follow: bool) -> AsyncIterator[bytes]:
        """Yields a container's lines, each after its timestamp. They begin in the second of `since`."""
        query = {"container": container, "timestamps": "true", "follow": json.dumps(follow)}
        query |= {"sinceTime": since} if since else {}
        timeout = aiohttp.ClientTimeout(
            connect=_TIMEOUT_SECONDS, sock_read=None if follow else _TIMEOUT_SECONDS
        )
        with self._reaching():
            response = await self._send("GET", f"{PODS.path_of(pod)}/log", query, timeout)
            if response.status >= 400:
                _parsed(response.status, await response.read())
            async with response.response as stream:
                rest = b""
                async for part in stream.content.iter_any():
                    *lines, rest = (rest + part).split(b"\n")
                    for line in lines:
                        yield line
                if rest:
                    yield rest

    async def proxied(
        self, namespace: str, service: str, path: str, query: dict[str, str], headers: dict[str, str]
    ) -> tuple[int, bytes]:
        """Gets a path from a Service, which is named as `name:port`. Returns the status and the body."""
        with self._reaching():
            target, timeout = f"{SERVICES.path(namespace, service)}/proxy{path}", aiohttp.ClientTimeout(120)
            response = await self._send("GET", target, query, timeout, headers=headers)
            return response.status, await response.read()

    async def create(self, kind: Kind, body: Object) -> Object:
        path = kind.path(body["metadata"].get("namespace"))
        return await self._call("POST", path, _typed(kind, body), query={"fieldValidation": "Strict"})

    async def merge(self, kind: Kind, patch: Object) -> Object:
        """A `uid` or `resourceVersion` in the patch's metadata must match the object's."""
        return await self._call("PATCH", kind.path_of(patch), patch, "application/merge-patch+json")

    async def resize(self, pod: Object, patch: Object) -> Object:
        """Changes a running Pod's resources."""
        path = f"{PODS.path_of(pod)}/resize"
        return await self._call("PATCH", path, patch, "application/strategic-merge-patch+json")

    async def apply(self, kind: Kind, body: Object, manager: str) -> Object:
        """Applies on the server: to the status if `body` has one, and else to the object."""
        path = kind.path_of(body) + ("/status" if "status" in body else "")
        query = {"fieldManager": manager, "force": "true"}
        return await self._call("PATCH", path, _typed(kind, body), "application/apply-patch+yaml", query)

    async def set_status(self, kind: Kind, body: Object, status: Object) -> Object:
        patch = [
            {"op": "test", "path": "/metadata/uid", "value": body["metadata"]["uid"]},
            {"op": "add", "path": "/status", "value": status},
        ]
        return await self._call("PATCH", f"{kind.path_of(body)}/status", patch, "application/json-patch+json")

    async def delete(self, kind: Kind, body: Object, *, grace_seconds: int | None = None) -> Object | None:
        """Deletes this very object, and not a later one of its name. Returns None if it had gone."""
        options = {"preconditions": {"uid": body["metadata"]["uid"]}, "gracePeriodSeconds": grace_seconds}
        try:
            return await self._call("DELETE", kind.path_of(body), options)
        except ApiError as error:
            if error.status not in (404, 409):
                raise
            return None

    async def _call(
        self,
        method: str,
        path: str,
        body: object = None,
        content_type: str = "application/json",
        query: dict[str, str] | None = None,
    ) -> Object:
        if method != "GET" and not self.may_write():
            raise ApiError(0, "this operator is not the leader")
        with self._reaching():
            timeout = aiohttp.ClientTimeout(_TIMEOUT_SECONDS)
            response = await self._send(method, path, query or {}, timeout, body, content_type)
            content = await response.read()
        return _parsed(response.status, content)

    async def _send(
        self,
        method: str,
        path: str,
        query: dict[str, str],
        timeout: aiohttp.ClientTimeout,
        body: object = None,
        content_type: str = "application/json",
        headers: dict[str, str] | None = None,
    ) -> Any:
        request = await self._api.param_serialize(
            method,
            path,
            query_params=list(query.items()),
            header_params={"Content-Type": content_type, "Accept": "application/json", **(headers or {})},
            body=body,
            auth_settings=["BearerToken"],
        )
        return await self._api.call_api(*request, _request_timeout=timeout)

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, OSError) as error:
            raise ApiError(0, f"no answer from {self.server}: {str(error) or 'timed out'}") from error


def _parsed(status: int, content: bytes) -> Object:
    try:
        answer: Object = json.loads(content)
    except ValueError:
        raise ApiError(status, content.decode(errors="replace").strip()[:200]) from None
    if status >= 400:
        raise ApiError(status, answer.get("message", f"HTTP {status}"))
    return answer


def _typed(kind: Kind, body: Object) -> Object:
    return {"apiVersion": kind.api_version, "kind": kind.name} | body
