"""The life of a worker process. Each rank loads the model; then rank 0 runs the loop, and the rest follow."""

import contextlib
from typing import Any, NoReturn

import msgspec
import torch
import zmq
from llguidance import LLTokenizer

from hotseat_engine.ipc.heartbeat import BEAT_SECONDS, HeartbeatWriter, Phase
from hotseat_engine.ipc.messages import Load, Resize, SetSleepLevel, WriteImage
from hotseat_engine.memory.arena import OutOfMemory
from hotseat_engine.worker.distributed.broadcast import (
    Broadcaster,
    Call,
    CopyBlocks,
    Draft,
    DropFeatures,
    Forward,
    LoadAdapter,
    ParkTile,
    PoolTexts,
    Receiver,
    RunTower,
)
from hotseat_engine.worker.distributed.peers import Peers
from hotseat_engine.worker.image_writer import write_image
from hotseat_engine.worker.loop import WorkerLoop
from hotseat_engine.worker.pooling_loop import PoolingLoop
from hotseat_engine.worker.pooling_runner import PoolingRunner
from hotseat_engine.worker.runner import Runner
from hotseat_shared.linux.lineage import name_process


def run_rank(socket: zmq.Socket[Any], vocabulary: LLTokenizer | None) -> None:
    """Waits for the front's first message. It then writes the weight image, or serves until it is ended."""
    match msgspec.msgpack.decode(socket.recv(), type=WriteImage | Load):
        case WriteImage(setup, heartbeat_fd):
            name_process("hotseat-image")
            write_image(
                setup, HeartbeatWriter(heartbeat_fd), lambda told: socket.send(msgspec.msgpack.encode(told))
            )
        case Load() as load:
            name_process("hotseat-worker")
            _serve(load, socket, vocabulary)


def _serve(load: Load, socket: zmq.Socket[Any], vocabulary: LLTokenizer | None) -> None:
    setup, heartbeat = load.setup, HeartbeatWriter(load.heartbeat_fd)
    peers = Peers.meet(setup.rank, setup.ranks, load.rendezvous_fd)
    load_model = PoolingRunner if setup.spec.pooler else Runner
    if peers.rank > 0:
        receiver = Receiver(load.broadcast_address, peers.rank)
        _follow(receiver, load_model(setup, peers, heartbeat=heartbeat), heartbeat)
    broadcaster = Broadcaster(load.broadcast_address, peers.count) if peers.count > 1 else None
    runner = load_model(setup, peers, heartbeat=heartbeat, broadcaster=broadcaster)
    if isinstance(runner, PoolingRunner):
        PoolingLoop(socket, setup, runner, heartbeat).run()
    else:
        WorkerLoop(socket, setup, runner, heartbeat, vocabulary).run()


def _follow(receiver: Receiver, runner: Runner | PoolingRunner, heartbeat: HeartbeatWriter) -> NoReturn:
    """Repeats each call of rank 0's runner. It sends no beats: if this rank hangs, so does rank 0."""
    heartbeat.enter(Phase.FIRST_STEPS)
    while True:
        match receiver.receive():
            case Resize(grant):
                # Rank 0 gets the same error, and chooses what to try next.
                with contextlib.suppress(OutOfMemory):
                    runner.resize(grant)
            case SetSleepLevel(level):
                runner.set_sleep_level(level)
            case PoolTexts(batch, start, stop) if isinstance(runner, PoolingRunner):
                runner.run(batch, range(start, stop))
            case call if isinstance(runner, Runner):
                _repeat(call, runner)
                # To wait at once would keep this rank from running ahead. But if no call follows, rank 0
                # may be stuck on a fault of this device, which shows only in a call to it.
                if isinstance(call, Forward) and not receiver.poll(BEAT_SECONDS):
                    runner.synchronize()


def _repeat(call: Call, runner: Runner) -> None:
    """Makes one of the calls that only a model which generates has."""
    match call:
        case Forward(chunks, fed):
            memory = runner.model.arena.memory
            runner.forward(chunks, fed=memory.new_zeros(fed, dtype=torch.int64) if fed else None)
        case Draft(draft_inputs):
            runner.draft(draft_inputs)
        case RunTower(layer):
            runner.run_tower(layer)
        case ParkTile():
            runner.park_tile()
        case DropFeatures(keys):
            runner.drop_features(keys)
        case CopyBlocks(copies):
            runner.copy_blocks(copies)
        case LoadAdapter(adapter, slot):
            runner.load_adapter(adapter, slot)
