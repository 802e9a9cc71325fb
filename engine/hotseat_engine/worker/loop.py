"""The step loop: take orders, schedule, run, report."""

import itertools
import logging
import time
from typing import Any

import msgspec
import zmq
from llguidance import LLTokenizer

from hotseat_engine.contract import OUT_OF_MEMORY, Problem
from hotseat_engine.core.batch import Piece, Sampling
from hotseat_engine.core.messages import (
    Abort,
    Generate,
    Load,
    Loaded,
    Resize,
    Resized,
    Shelve,
    Shelved,
    Stepped,
    ToFront,
    Token,
    ToWorker,
    Verdict,
)
from hotseat_engine.core.pulse import BEAT_SECONDS, Pulse, write_pulse
from hotseat_engine.core.scheduler import Scheduler
from hotseat_engine.core.sequence import Batch
from hotseat_engine.memory.arena import OutOfMemory
from hotseat_engine.worker.faults import is_out_of_memory
from hotseat_engine.worker.guide import Guides
from hotseat_engine.worker.peers import Peers
from hotseat_engine.worker.relay import Leader, follow
from hotseat_engine.worker.speculator import Speculator
from hotseat_engine.worker.steering import first_picks
from hotseat_shared.sizes import format_size

log = logging.getLogger(__name__)

# Steps are halved on out-of-memory, and double again after each run of this many good ones.
_CALM_STEPS = 100
# How often a step of one token may run out of memory in a row, a beat apart, before the worker gives up.
_LEAST_STEP_TRIES = 20
_COMPILE_POLL_MILLISECONDS = 2


def work(socket: zmq.Socket[Any], vocabulary: LLTokenizer | None) -> None:
    """A worker's life. Rank 0 runs the loop, and any others follow it."""
    load = msgspec.msgpack.decode(socket.recv(), type=Load)
    peers = Peers.meet(load.setup.rank, load.setup.ranks, load.rendezvous_fd)
    if peers.rank:
        follow(load.setup, peers, load.relay)
    Loop(socket, load, peers, vocabulary).run()


class Loop:
    def __init__(
        self, socket: zmq.Socket[Any], load: Load, peers: Peers, vocabulary: LLTokenizer | None
    ) -> None:
        self._guides = Guides(vocabulary)
        self._socket = socket
        self._decoder: msgspec.msgpack.Decoder[ToWorker] = msgspec.msgpack.Decoder(ToWorker)
        self._setup = setup = load.setup
        self._pulse_fd, self._beats = load.pulse_fd, itertools.count(1)
        self._runner = Leader(setup, peers, load.relay)
        # A fault that any prefill, batch or decode would meet ends it here, where no request is blamed.
        prefill, decode = Piece([0, 0], 0, [0], Sampling()), Piece([0], 0, [0], Sampling(temperature=1.0))
        self._runner.run([prefill, decode])
        self._runner.run([decode])
        self._grant = self._runner.footprint.minimum
        self._scheduler = Scheduler(
            block_size=setup.footprint.block_size,
            max_num_seqs=setup.footprint.max_num_seqs,
            prefix_caching=setup.prefix_caching,
            host_slots=setup.footprint.host_kv // setup.footprint.block_bytes,
            state_blocks=setup.footprint.state_blocks,
            draft_tokens=setup.speculation.num_speculative_tokens if setup.speculation else 0,
        )
        self._speculator = (
            Speculator(setup.speculation, self._runner, self._scheduler, self._guides)
            if setup.speculation
            else None
        )
        self._budget = setup.max_batch_tokens
        self._good_steps = self._failed_tries = 0
        self._send(Loaded(self._runner.footprint, self._runner.problem, self._runner.checksum))

    def run(self) -> None:
        while True:
            if not self.advance():
                self._report([], [])
                self._idle()

    def advance(self) -> bool:
        """Takes the orders that have come, and runs one step. False if there was nothing to run."""
        while self._socket.poll(0):
            self._obey()
        for order in self._guides.compiled():
            self._scheduler.add(order)
        batch = self._scheduler.schedule(self._budget)
        self._move_blocks()
        if batch:
            self._step(batch)
        return bool(batch)

    def _step(self, batch: Batch) -> None:
        pieces = [piece for _, piece in batch]
        requests = [sequence.order.request for sequence, _ in batch]
        prefill = sum(len(piece.tokens) for piece in pieces if len(piece.tokens) - piece.drafts > 1)
        longest = max(piece.start + len(piece.tokens) for piece in pieces)
        write_pulse(self._pulse_fd, Pulse(next(self._beats), "stepping", requests, prefill, longest))
        now = time.monotonic()
        for sequence, _ in batch:
            sequence.began = sequence.began or now
        guides = list(map(self._guides.ready.get, requests))
        try:
            logits = self._runner.logits(pieces, guides)
            picked = first_picks(logits, pieces, guides)
        except Exception as error:
            # Any other error may have poisoned the context, and other ranks are left in a collective.
            if (
                not is_out_of_memory(error)
                or self._setup.ranks > 1
                or self._failed_tries >= _LEAST_STEP_TRIES
            ):
                raise
            self._step_smaller(sum(len(piece.tokens) for piece in pieces))
            return
        self._good_steps, self._failed_tries = self._good_steps + 1, 0
        if self._good_steps % _CALM_STEPS == 0:
            self._budget = min(2 * self._budget, self._setup.max_batch_tokens)
        tokens = list(map(self._guides.accept, self._scheduler.record(batch, picked)))
        more, verdicts = self._speculator.verify(batch, logits) if self._speculator else ([], [])
        self._report(tokens + more, verdicts)
        # The drafter's own take their room.
        del logits
        if self._speculator:
            self._speculator.propose(batch)

    def _report(self, tokens: list[Token], verdicts: list[Verdict]) -> None:
        copied = self._runner.model.copied
        self._send(Stepped(tokens, self._scheduler.stats(), copied, verdicts))
        copied.clear()

    def _move_blocks(self) -> None:
        if moves := self._scheduler.pool.moves():
            write_pulse(self._pulse_fd, Pulse(next(self._beats), "resizing"))
            self._runner.move(moves)

    def _step_smaller(self, tokens: int) -> None:
        """Nothing of the failed step was recorded, so it is simply scheduled again."""
        self._budget, self._good_steps = max(tokens // 2, 1), 0
        log.warning("a step of %d tokens ran out of memory; going on with %d", tokens, self._budget)
        if tokens == 1:
            self._failed_tries += 1
            time.sleep(BEAT_SECONDS)

    def _idle(self) -> None:
        while True:
            write_pulse(self._pulse_fd, Pulse(next(self._beats), "idle"))
            waiting = bool(self._guides.compiling)
            if (
                self._socket.poll(_COMPILE_POLL_MILLISECONDS if waiting else int(BEAT_SECONDS * 1000))
                or waiting
            ):
                return

    def _obey(self) -> None:
        match self._decoder.decode(self._socket.recv()):
            case Generate() as order:
                if self._guides.admit(order):
                    self._scheduler.add(order)
            case Abort(request):
                self._guides.drop(request)
                self._scheduler.remove(request)
            case Resize(grant):
                write_pulse(self._pulse_fd, Pulse(next(self._beats), "resizing"))
                self._send(self._resize(grant))
            case Shelve(level):
                write_pulse(self._pulse_fd, Pulse(next(self._beats), "resizing"))
                self._send(Shelved(self._runner.shelve(level)))

    def _resize(self, grant: int) -> Resized:
        # The scheduler lets go of blocks before they are unmapped, and learns of them after they are mapped.
        self._scheduler.resize(min(self._blocks(grant), self._scheduler.pool.size))
        self._move_blocks()
        problem, least = None, max(self._runner.footprint.minimum, self._grant)
        # Where something else holds part of the grant, less KV is better than no wake.
        for target in (grant, *((least + (grant - least) // 2, least) if grant > least else ())):
            try:
                self._runner.resize(target)
                self._grant = target
                break
            except OutOfMemory as error:
                message = f"could not fill a grant of {format_size(grant)}: {error}"
                problem = Problem(OUT_OF_MEMORY, message, transient=True)
        self._scheduler.resize(self._blocks(self._grant))
        return Resized(self._grant, problem, self._runner.copy_rate)

    def _blocks(self, grant: int) -> int:
        blocks = self._runner.footprint.blocks(grant)
        return blocks if self._setup.max_blocks is None else min(blocks, 1 + self._setup.max_blocks)

    def _send(self, message: ToFront) -> None:
        self._socket.send(msgspec.msgpack.encode(message))
