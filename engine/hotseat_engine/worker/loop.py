"""The worker's loop: obeys its front's orders, and between them has steps run."""

from typing import Any

import msgspec
import zmq
from llguidance import LLTokenizer

from hotseat_engine.contract import OUT_OF_MEMORY, Problem
from hotseat_engine.ipc.heartbeat import BEAT_SECONDS, HeartbeatWriter, Phase
from hotseat_engine.ipc.messages import (
    Abort,
    Generate,
    Load,
    Loaded,
    Resize,
    Resized,
    SamplingParams,
    SetSleepLevel,
    SleepLevelSet,
    ToFront,
    ToWorker,
)
from hotseat_engine.memory.arena import OutOfMemory
from hotseat_engine.scheduler.batch import ScheduledChunk
from hotseat_engine.scheduler.scheduler import Scheduler
from hotseat_engine.worker.distributed.broadcast import Leader, follow
from hotseat_engine.worker.distributed.peers import Peers
from hotseat_engine.worker.sampling.logits_processor import LogitsProcessors
from hotseat_engine.worker.stepper import Stepper
from hotseat_shared.sizes import format_size

_COMPILE_POLL_MILLISECONDS = 2


def work(socket: zmq.Socket[Any], vocabulary: LLTokenizer | None) -> None:
    """A worker's life. Rank 0 runs the loop, and any others follow it."""
    load = msgspec.msgpack.decode(socket.recv(), type=Load)
    peers = Peers.meet(load.setup.rank, load.setup.ranks, load.rendezvous_fd)
    if peers.rank:
        follow(load.setup, peers, load.relay, HeartbeatWriter(load.heartbeat_fd))
    WorkerLoop(socket, load, peers, vocabulary).run()


class WorkerLoop:
    def __init__(
        self, socket: zmq.Socket[Any], load: Load, peers: Peers, vocabulary: LLTokenizer | None
    ) -> None:
        self._processors = LogitsProcessors(vocabulary)
        self._socket = socket
        self._decoder: msgspec.msgpack.Decoder[ToWorker] = msgspec.msgpack.Decoder(ToWorker)
        self._setup = setup = load.setup
        self._heartbeat = HeartbeatWriter(load.heartbeat_fd)
        self.runner = Leader(setup, peers, load.relay, self._heartbeat)
        self._heartbeat.enter(Phase.FIRST_STEPS)
        # A fault that any prefill, batch or decode would meet ends it here, where no request is blamed.
        prefill, decode = (
            ScheduledChunk([0, 0], 0, [0], SamplingParams()),
            ScheduledChunk([0], 0, [0], SamplingParams(temperature=1.0)),
        )
        self.runner.run([prefill, decode])
        self._heartbeat.tick()
        self.runner.run([decode])
        self._grant = self.runner.footprint.minimum
        self._scheduler = Scheduler(
            block_size=setup.footprint.block_size,
            max_num_seqs=setup.footprint.max_num_seqs,
            prefix_caching=setup.prefix_caching,
            host_slots=setup.footprint.host_kv // setup.footprint.block_bytes,
            state_blocks=setup.footprint.state_blocks,
            draft_tokens=setup.speculation.num_speculative_tokens if setup.speculation else 0,
        )
        self._stepper = Stepper(
            setup, self.runner, self._scheduler, self._processors, self._heartbeat, self._send
        )
        self._send(Loaded(self.runner.footprint, self.runner.problem, self.runner.checksum))

    def run(self) -> None:
        while True:
            if not self.advance():
                self._stepper.report([], [])
                self._idle()

    def advance(self) -> bool:
        """Takes the orders that have come, and sees one step to its end. False if there was none."""
        stepper = self._stepper
        if stepper.flight is None:
            while self._socket.poll(0):
                self._obey()
            for request in self._processors.compiled():
                self._scheduler.add(request)
            if not stepper.start():
                return False
        if stepper.flight is None or self._socket.poll(0) or self._processors.compiling:
            stepper.land()
        else:
            stepper.follow(stepper.flight)
        return True

    def _idle(self) -> None:
        while True:
            self._heartbeat.beat("idle")
            waiting = bool(self._processors.compiling)
            if (
                self._socket.poll(_COMPILE_POLL_MILLISECONDS if waiting else int(BEAT_SECONDS * 1000))
                or waiting
            ):
                return

    def _obey(self) -> None:
        match self._decoder.decode(self._socket.recv()):
            case Generate() as request:
                if self._processors.admit(request):
                    self._scheduler.add(request)
            case Abort(request_id):
                self._processors.drop(request_id)
                self._scheduler.remove(request_id)
            case Resize(grant):
                self._heartbeat.beat("resizing")
                self._send(self._resize(grant))
            case SetSleepLevel(level):
                self._heartbeat.beat("resizing")
                self._send(SleepLevelSet(self.runner.set_sleep_level(level)))

    def _resize(self, grant: int) -> Resized:
        # The scheduler lets go of blocks before they are unmapped, and learns of them after they are mapped.
        self._scheduler.resize(min(self._blocks(grant), self._scheduler.pool.size))
        self._stepper.move_blocks()
        problem, least = None, max(self.runner.footprint.minimum, self._grant)
        # Where something else holds part of the grant, less KV is better than no wake.
        for target in (grant, *((least + (grant - least) // 2, least) if grant > least else ())):
            try:
                self.runner.resize(target)
                self._grant = target
                break
            except OutOfMemory as error:
                message = f"could not fill a grant of {format_size(grant)}: {error}"
                problem = Problem(OUT_OF_MEMORY, message, transient=True)
        self._scheduler.resize(self._blocks(self._grant))
        return Resized(self._grant, problem, self.runner.copy_rate)

    def _blocks(self, grant: int) -> int:
        blocks = self.runner.footprint.blocks(grant)
        return blocks if self._setup.max_blocks is None else min(blocks, 1 + self._setup.max_blocks)

    def _send(self, message: ToFront) -> None:
        self._socket.send(msgspec.msgpack.encode(message))
