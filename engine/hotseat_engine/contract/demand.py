"""Sums up a replica's open requests as the `Demand` that it reports to its arbiter."""

import itertools
from collections.abc import Collection
from operator import attrgetter
from typing import Protocol

import msgspec

from hotseat_engine.contract.control import Demand
from hotseat_engine.contract.footprint import Footprint

# A turn has KV for at least this much more of a request's output, counted from its prompt's end.
REACH_TOKENS = 1024
# A request asks for KV for this many tokens beyond those that it has.
_LOOKAHEAD_TOKENS = 256
# A prompt also asks for this many tokens beyond its sliding windows, so that its chunks can be long.
_CHUNK_TOKENS = 4096


class OpenRequest(Protocol):
    """What `demand_of` reads of a request. All are counts of tokens."""

    @property
    def prompt(self) -> int:
        """Its prompt. For a pooling model, the texts that have no result yet."""

    @property
    def reach(self) -> int:
        """The present value of the function `reach`. It is read of every request, however long the queue."""

    @property
    def length(self) -> int:
        """Its prompt, and its output so far."""

    @property
    def limit(self) -> int:
        """The length at which it ends, unless it stops before."""


def reach(prompt: int, made: int, limit: int) -> int:
    """The KV that a turn must hold for a request, in tokens. It rises each `REACH_TOKENS` of output."""
    return min(prompt + (made // REACH_TOKENS + 1) * REACH_TOKENS, limit)


def demand_of(
    footprint: Footprint,
    requests: Collection[OpenRequest],
    due: Collection[OpenRequest] = (),
    deferred: Collection[OpenRequest] = (),
    *,
    load: bool,
    waited: float,
) -> Demand:
    """Sums up a replica's interactive requests, and its lines that are due or deferred, each oldest first."""
    demand = _demand_of(footprint, requests or due or deferred, load=load, waited=waited)
    if not (lines := len(due) + len(deferred)):
        return demand
    running = list(itertools.islice(itertools.chain(requests, due, deferred), footprint.max_num_seqs))
    return msgspec.structs.replace(
        demand,
        requests=len(requests) + lines,
        tokens=_demand_of(footprint, running, load=load, waited=waited).tokens,
        # A line that is due may be at the head of the queue, so the turn must hold it too.
        longest=max([demand.longest, *map(attrgetter("reach"), due)]) if footprint.has_kv else 0,
        prefill=demand.prefill if requests else 0,
        lines=lines,
        due=len(due),
    )


def _demand_of(
    footprint: Footprint, requests: Collection[OpenRequest], *, load: bool, waited: float
) -> Demand:
    if not footprint.has_kv:
        queued = sum(map(attrgetter("prompt"), requests))
        return Demand(len(requests), load=load, waited=waited, prefill=_rounded_up(queued, bits=3))
    # Each request also holds a partly filled block.
    held, extra = footprint.request_tokens, footprint.block_size
    tokens = prefill = recompute = prompt = 0
    host = footprint.host_tokens
    for request in itertools.islice(requests, footprint.max_num_seqs):
        length = request.length
        tokens += held(min(length + _LOOKAHEAD_TOKENS, request.limit) + extra)
        if length == request.prompt:
            prefill, prompt = prefill + length, max(prompt, length)
        else:
            size = held(length + extra)
            if size > host:
                # A part of a window or of a state is of no use, so all of such a request is computed again.
                recompute += length + extra if footprint.windows or footprint.state_blocks else size - host
            host = max(host - size, 0)
    if windows := footprint.windows:
        tokens += windows.tables * min(max(prompt - windows.blocks * footprint.block_size, 0), _CHUNK_TOKENS)
    return Demand(
        requests=len(requests),
        tokens=_rounded_up(tokens, bits=0),
        load=load,
        waited=waited,
        longest=max(map(attrgetter("reach"), requests), default=0),
        prefill=prefill,
        recompute=_rounded_up(recompute, bits=3),
    )


def _rounded_up(tokens: int, bits: int) -> int:
    """Keeps this many leading bits of a count that changes with every step, so that it is seldom reported."""
    unit = 1 << max((tokens - 1).bit_length() - bits, 0)
    return -(-tokens // unit) * unit
