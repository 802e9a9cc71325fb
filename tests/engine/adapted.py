"""Adapters that PEFT has written, and the front's real registry to load them for a worker in this process."""

import asyncio
import contextlib
import copy
import os
import warnings
from dataclasses import dataclass

import torch
from msgspec.structs import replace

from hotseat_engine.contract import Adapter, Adapters
from hotseat_engine.front.adapters.registry import AdapterRegistry
from hotseat_engine.front.adapters.store import AdapterStore
from hotseat_engine.ipc.worker_setup import WorkerSetup
from hotseat_shared.linux.memory_file import memory_file
from tests.engine.worker.inprocess import options_of


def save_adapter(reference, folder, *, seed=1, **settings):
    """Returns PEFT's model for a random adapter of transformers' `reference`, which stays as it is."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    with warnings.catch_warnings(action="ignore"):
        model = get_peft_model(copy.deepcopy(reference), config).eval()
        for name, tensor in model.state_dict().items():
            if "lora_" in name:
                tensor.normal_(0, 0.15)
        # Left to itself, PEFT would ask the hub whether the vocabulary has changed.
        model.save_pretrained(folder, save_embedding_layers="lm_head" in settings.get("target_modules", ()))
    return model


@torch.inference_mode()
def greedy(reference, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(reference(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


@dataclass
class Listing:
    """A registry, and the setup that it has asked for last."""

    registry: AdapterRegistry
    setup: WorkerSetup
    changed: asyncio.Event
    refits: int = 0

    async def set(self, room=None, may_shorten=False, **folders):
        """Orders these adapters, and returns each one's entry once none is loading."""
        self.registry.obey(
            Adapters(
                tuple(Adapter(name, str(path)) for name, path in folders.items()),
                room=room,
                may_shorten=may_shorten,
            )
        )
        await self.until(lambda: not any(map(self.registry.is_loading, folders)))
        return [self.registry.listed[name] for name in folders]

    async def until(self, condition):
        while not condition():
            await self.changed.wait()
            self.changed.clear()


@contextlib.asynccontextmanager
async def listing(setup, *flags):
    def on_refit(slots, footprint):
        made.setup, made.refits = replace(setup, slots=slots, footprint=footprint), made.refits + 1

    changed, store = asyncio.Event(), AdapterStore(memory_file("disk"))
    made = Listing(AdapterRegistry(options_of("m", *flags), store, changed.set, on_refit), setup, changed)
    await made.registry.start([replace(setup, spec=setup.spec.for_rank(rank)) for rank in range(setup.ranks)])
    try:
        yield made
    finally:
        made.registry.obey(Adapters())


@contextlib.contextmanager
def with_adapters(setup, folders, *flags):
    """Gives the setup with slots for these adapters, and each one as a request would name it."""

    async def load():
        async with listing(replace(setup, largest_grant=setup.largest_grant + 2**26), *flags) as made:
            entries = await made.set(**{f"adapter-{index}": folder for index, folder in enumerate(folders)})
            assert [entry.problem for entry in entries] == [None] * len(entries)
            return made.setup, [entry.stored for entry in entries], made.registry.store.fds

    fitted, stored, fds = asyncio.run(load())
    try:
        yield fitted, stored
    finally:
        for fd in fds:
            os.close(fd)
