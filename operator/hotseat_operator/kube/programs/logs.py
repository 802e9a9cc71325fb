"""What `hotseat logs` reads in a cluster: the logs of all of a model's Pods, as they come and go."""

import asyncio
import re
from collections.abc import AsyncIterator

from hotseat_operator.api.fields import DNS_LABEL, DNS_NAME
from hotseat_operator.api.shared_gpu import label_value
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.pods.builders import CONTAINER
from hotseat_operator.kube.runtime.client import MODELS, PODS, ApiError, Client, Object

_LIST_SECONDS = 2.0
# The API server says so of a Pod whose container has yet to start, and of one that has just gone.
_NO_LOG_NOW = (400, 404)


async def find_model(client: Client, name: str, namespace: str | None) -> Object | None:
    """`name` may be `namespace/name`. The default namespace is the context's, as it is for kubectl."""
    prefix, _, name = name.rpartition("/")
    namespace = namespace or prefix or client.namespace
    if prefix in ("", namespace) and re.fullmatch(DNS_LABEL, namespace) and re.fullmatch(DNS_NAME, name):
        return await client.get(MODELS, namespace, name)
    return None


async def model_log(client: Client, model: Object, *, follow: bool) -> AsyncIterator[bytes]:
    """Yields lines, after their Pods' names. With `follow` it ends once the model and its Pods are gone."""
    reader = _Reader(client, model)
    if not follow:
        for pod in await reader.pods():
            async for line in reader.lines(pod, follow=False):
                yield line
        return
    lines: asyncio.Queue[bytes | ApiError | None] = asyncio.Queue(1000)
    following = asyncio.create_task(reader.follow(lines))
    try:
        while entry := await lines.get():
            if isinstance(entry, ApiError):
                raise entry
            yield entry
    finally:
        following.cancel()


class _Reader:
    """Owns how far each Pod's log has been read. So a log that ends, as at a restart, is read on later."""

    def __init__(self, client: Client, model: Object) -> None:
        self._client = client
        self._namespace, self._name = model["metadata"]["namespace"], model["metadata"]["name"]
        # The latest timestamp, by the Pod's UID. kubelet writes them in a fixed width, so they sort as text.
        self._read_until: dict[str, bytes] = {}

    async def pods(self) -> list[Object]:
        """Oldest first."""
        selector = f"{labels.MODEL}={label_value(self._name)}"
        found = (await self._client.list(PODS, namespace=self._namespace, labels=selector))["items"]
        ours = [pod for pod in found if labels.annotation(pod, labels.MODEL) == self._name]
        return sorted(ours, key=lambda pod: pod["metadata"]["creationTimestamp"])

    async def lines(self, pod: Object, *, follow: bool) -> AsyncIterator[bytes]:
        uid, prefix = pod["metadata"]["uid"], f"[{pod['metadata']['name']}] ".encode()
        since = self._read_until.get(uid, b"")
        try:
            async for line in self._client.log(pod, CONTAINER, since=since.decode(), follow=follow):
                time, _, text = line.partition(b" ")
                # kubelet's own complaints have no timestamp.
                if time[:1].isdigit() and time > since:
                    self._read_until[uid] = max(time, self._read_until.get(uid, b""))
                    yield prefix + text + b"\n"
        except ApiError as error:
            if error.status not in _NO_LOG_NOW:
                raise

    async def follow(self, out: asyncio.Queue[bytes | ApiError | None]) -> None:
        """Puts lines in `out`, and at last None or an error."""

        async def copy(pod: Object) -> None:
            async for line in self.lines(pod, follow=True):
                await out.put(line)

        copying: dict[str, asyncio.Task[None]] = {}
        try:
            async with asyncio.TaskGroup() as tasks:
                while (pods := await self.pods()) or await self._client.get(
                    MODELS, self._namespace, self._name
                ):
                    for pod in pods:
                        if (uid := pod["metadata"]["uid"]) not in copying or copying[uid].done():
                            copying[uid] = tasks.create_task(copy(pod))
                    await asyncio.sleep(_LIST_SECONDS)
        except* ApiError as errors:
            await out.put(next(each for each in errors.exceptions if isinstance(each, ApiError)))
        await out.put(None)
