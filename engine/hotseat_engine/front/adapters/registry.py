"""The list of a replica's adapters: it loads each one, retries those that fail, and makes room for them."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from hotseat_engine.checkpoint.adapters.inspect import about, with_adapter
from hotseat_engine.checkpoint.adapters.peft_config import INVALID, UNSUPPORTED
from hotseat_engine.checkpoint.tensors import MERGE_ADVICE
from hotseat_engine.config.adapter_sizing import adapter_memory, fitted_slots, wanted_slots
from hotseat_engine.config.options import Options
from hotseat_engine.contract import Adapter, AdapterReport, Adapters, AdapterState, Footprint, Problem
from hotseat_engine.errors import Unservable
from hotseat_engine.front.adapters.packing import pack
from hotseat_engine.front.adapters.store import AdapterStore
from hotseat_engine.ipc.messages import StoredAdapter
from hotseat_engine.ipc.worker_setup import WorkerSetup
from hotseat_engine.models.adapters import NO_SLOTS, SlotLayout, Slots
from hotseat_shared.backoff import Backoff
from hotseat_shared.sizes import format_size

log = logging.getLogger(__name__)

_RETRY_BACKOFF = Backoff(first=5, longest=300, factor=2)
# Downloads may take minutes, so they have threads that no request waits for.
_LOADERS = ThreadPoolExecutor(4, "adapters")


@dataclass(eq=False)
class Listed:
    """An adapter in the list. It is ready once it is `stored`, and has failed while it has a `problem`."""

    adapter: Adapter
    stored: StoredAdapter | None = None
    problem: Problem | None = None
    commit: str | None = None
    loading: asyncio.Task[None] | None = None

    @property
    def state(self) -> AdapterState:
        if self.stored:
            return AdapterState.READY
        return AdapterState.FAILED if self.problem else AdapterState.LOADING

    def stands_for(self, adapter: Adapter) -> bool:
        return adapter.source == self.adapter.source and adapter.revision in (
            self.adapter.revision,
            self.commit,
        )


class AdapterRegistry:
    """Owns the list, the store, and the choice of the model's slots.

    An adapter is ready only once `on_refit` has been told of slots that hold it, so no worker gets a request
    that it has no room for. Slots never shrink, since a removed adapter's requests may still be running.
    """

    def __init__(
        self,
        options: Options,
        store: AdapterStore,
        on_change: Callable[[], None],
        on_refit: Callable[[Slots, Footprint], None],
    ) -> None:
        self.store = store
        self.listed = {adapter.name: Listed(adapter) for adapter in options.lora_modules}
        # False until the operator of a new front has said which adapters there are.
        self.complete = options.control_port is None
        self.slots = NO_SLOTS
        self._options = options
        self._on_change = on_change
        self._on_refit = on_refit
        self._reports: tuple[AdapterReport, ...] | None = None
        # Each rank's setup as it is without adapters, and the latest order, which says what room there is.
        self._setups: list[WorkerSetup] = []
        self._order = Adapters()
        self._layouts: asyncio.Future[list[SlotLayout]] | None = None

    @property
    def reports(self) -> tuple[AdapterReport, ...]:
        """It is the same object until something changes, since each of a swap's reports is compared."""
        if self._reports is None:
            self._reports = tuple(
                AdapterReport(each.adapter, each.state, each.commit, each.problem)
                for each in self.listed.values()
            )
        return self._reports

    def is_loading(self, name: str) -> bool:
        return name in self.listed and self.listed[name].state == AdapterState.LOADING

    def names_of(self, adapters: Iterable[StoredAdapter | None]) -> list[str]:
        """The names of those that are still listed."""
        wanted = set(filter(None, adapters))
        return [name for name, listed in self.listed.items() if listed.stored in wanted]

    async def start(self, setups: list[WorkerSetup]) -> None:
        """Begins to load the list, now that the model is known. Its files must have been downloaded."""
        self._setups = setups
        if self._options.enable_lora and not self._options.lora_modules:
            try:
                self._make_room((await self._each_layout())[0], 0, 0)
            except Unservable as error:
                log.warning("--enable-lora has no effect: %s", error)
        self._load_new()

    def obey(self, order: Adapters) -> None:
        """Makes this the list, beside the adapters of the flags. Running requests keep what they have."""
        before, self.listed, self.complete = self.listed, {}, True
        for name, adapter in {
            each.name: each for each in (*self._options.lora_modules, *order.adapters)
        }.items():
            kept = name in before and before[name].stands_for(adapter)
            self.listed[name] = before.pop(name) if kept else Listed(adapter)
            self.listed[name].adapter = adapter
        for removed in before.values():
            removed.stored = None
            if removed.loading:
                removed.loading.cancel()
        self._order = order
        if self._setups:
            self._load_new()
        self._changed()

    def expect_no_list(self) -> None:
        """An operator sends its list before any other order. One of an earlier release has none to send."""
        self.complete = True

    def _load_new(self) -> None:
        for listed in self.listed.values():
            listed.loading = listed.loading or asyncio.create_task(self._load_until_ready(listed))

    async def _load_until_ready(self, listed: Listed) -> None:
        for pause in map(_RETRY_BACKOFF.delay, itertools.count(1)):
            if (problem := await self._try(listed)) and problem != listed.problem:
                log.error("%s", problem.message)
            listed.problem = problem
            self._changed()
            if not problem:
                return
            await asyncio.sleep(pause)

    async def _try(self, listed: Listed) -> Problem | None:
        try:
            await self._load(listed)
        except Unservable as error:
            return error.problem
        except Exception as error:
            # Whatever an adapter's files hold, the model and the other adapters go on.
            log.exception("could not load adapter %s", listed.adapter.name)
            return Problem(INVALID, f"adapter {listed.adapter.name}: cannot read it: {error!r:.300}")
        return None

    async def _load(self, listed: Listed) -> None:
        adapter, options, setup = listed.adapter, self._options, self._setups[0]
        if adapter.name in options.names:
            raise Unservable(INVALID, f"adapter {adapter.name}: the model has that name. Give it another.")
        if setup.spec.pooler:
            cause = "the model embeds or reranks, and only one that generates takes adapters"
            raise Unservable(UNSUPPORTED, f"adapter {adapter.name}: {cause}. {MERGE_ADVICE}")
        layouts = await self._each_layout()
        use = partial(pack, layouts=layouts, model_files=setup.weight_files)
        packed = await asyncio.wrap_future(
            _LOADERS.submit(with_adapter, adapter, layouts[0], options.max_lora_rank, use)
        )
        with about(adapter):
            stored = await self.store.put(packed, adapter_memory(layouts[0], options, setup.image_size))
            self._make_room(layouts[0], packed.rank, len(packed.slots[0]))
        listed.stored, listed.commit = stored, packed.commit
        log.info("adapter %s is ready: rank %d, %s", adapter.name, packed.rank, format_size(stored.size))

    async def _each_layout(self) -> list[SlotLayout]:
        """Listing the layers of a large model takes a while, so it is done once, and only for an adapter."""
        if self._layouts is None:
            specs = [setup.spec for setup in self._setups]
            self._layouts = asyncio.wrap_future(_LOADERS.submit(lambda: list(map(SlotLayout.of, specs))))
        return await asyncio.shield(self._layouts)

    def _make_room(self, layout: SlotLayout, rank: int, size: int) -> None:
        """Grows the slots if they do not hold such an adapter, or if the list has outgrown their number."""
        slots, setup = self.slots, self._setups[0]
        needs = {"rank": max(rank, slots.rank), "size": max(size, slots.size), "listed": len(self.listed)}
        wanted = wanted_slots(layout, self._options, setup.image_size, **needs)
        fits = (wanted.size, wanted.rank) == (slots.size, slots.rank)
        if fits and wanted.count <= slots.count:
            return
        order = self._order
        room = min(setup.largest_grant, order.room or setup.largest_grant)
        may_shorten = order.may_shorten or self._options.max_model_len is None
        try:
            fitted, footprint = fitted_slots(
                wanted, setup.footprint, self._options, room, may_shorten=may_shorten
            )
        except Unservable:
            if fits:
                return
            raise
        if not fits or fitted.count > slots.count:
            self.slots = fitted
            log.info(
                "%d slots of %s for adapters up to rank %d, and requests of up to %d tokens",
                *(fitted.count, format_size(fitted.size), fitted.rank, footprint.max_model_len),
            )
            self._on_refit(fitted, footprint)

    def _changed(self) -> None:
        self._reports = None
        self._on_change()
