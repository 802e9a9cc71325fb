"""Runs kopf, whose handlers keep the caches current. The only module that imports it."""

import asyncio
import itertools
import logging
import os
import signal
import time
from collections.abc import Callable, Collection, Coroutine
from typing import Any

import kopf

from hotseat_operator.kube.runtime.cache import ObjectCache
from hotseat_operator.kube.runtime.client import ApiError, Client

log = logging.getLogger(__name__)

_Work = Callable[[], Coroutine[Any, Any, None]]

RESYNC_SECONDS = 120.0
# If a watch has not delivered a known change for this long, listings stand in for it.
_DOUBTED_SECONDS = 5.0


class _NoDiffs(kopf.AnnotationsDiffBaseStorage):
    """Keeps kopf from copying each object several times to find its changes, which no handler needs."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}


async def watching(client: Client, caches: list[ObjectCache], work: _Work, last: _Work | None = None) -> None:
    """Fills the caches, and runs `work` until a signal comes and `last` has run. A failure is raised."""
    # kopf looks up the user's name otherwise, and fails under a UID that has none.
    os.environ.setdefault("POD_ID", os.uname().nodename)
    await _refresh(client, caches)
    async with asyncio.TaskGroup() as tasks:
        background = [tasks.create_task(work()), tasks.create_task(_resync(client, caches))]
        watchers: list[asyncio.Task[Any]] = []
        # One kopf watches all its kinds in the same namespaces, so each scope has its own.
        for scope in {cache.namespaces for cache in caches}:
            watchers += await _spawn([cache for cache in caches if cache.namespaces == scope], scope)
        watchers.append(asyncio.create_task(_until_signal(last)))
        done, _ = await asyncio.wait(watchers, return_when=asyncio.FIRST_COMPLETED)
        for task in background:
            task.cancel()
    for watcher in watchers:
        watcher.cancel()
    await asyncio.wait(watchers, timeout=1)
    for watcher in done:
        watcher.result()


async def _until_signal(last: _Work | None) -> None:
    """Takes the signals over from kopf, which would stop its watches at once."""
    signalled = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    await signalled.wait()
    if last:
        await last()


async def _spawn(caches: list[ObjectCache], namespaces: tuple[str, ...]) -> Collection[asyncio.Task[Any]]:
    """Only event handlers are used, so kopf adds no finalizer or annotation to anything."""
    registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
    settings.scanning.disabled = True
    settings.posting.enabled = False
    settings.persistence.diffbase_storage = _NoDiffs()
    # Without these, a connection that has silently died is waited on for ever.
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    settings.watching.connect_timeout = 15
    # kopf's own pauses grow long and then give up, and a restarted API server should be met at once.
    settings.networking.error_backoffs = itertools.repeat(2.0)
    kopf.on.login(registry=registry)(kopf.login_with_service_account)
    for cache in caches:
        _follow(cache, registry, settings)
    return await kopf.spawn_tasks(
        registry=registry,
        settings=settings,
        standalone=True,
        clusterwide=not namespaces,
        namespaces=namespaces,
    )


def _follow(cache: ObjectCache, registry: kopf.OperatorRegistry, settings: kopf.OperatorSettings) -> None:
    resource = (cache.kind.api_version, cache.kind.plural)
    if cache.labels:
        settings.watching.label_selectors[resource] = cache.labels

    @kopf.on.event(*resource, registry=registry, id=cache.kind.plural)
    async def on_event(event: kopf.RawEvent, **_: Any) -> None:
        cache.watched(dict(event["object"]), gone=event["type"] == "DELETED")


async def _resync(client: Client, caches: list[ObjectCache]) -> None:
    # The first listing comes early, for what was deleted before the watches had started.
    due = time.monotonic() + 10.0
    while True:
        await asyncio.sleep(_DOUBTED_SECONDS)
        if time.monotonic() >= due or any(cache.stale_for > _DOUBTED_SECONDS for cache in caches):
            await _refresh(client, caches)
            due = time.monotonic() + RESYNC_SECONDS


async def _refresh(client: Client, caches: list[ObjectCache]) -> None:
    for cache in caches:
        while True:
            try:
                await cache.refresh(client)
                break
            except ApiError as error:
                log.warning("cannot list %s, and will try again: %s", cache.kind.plural, error)
                await asyncio.sleep(2)
