"""A real worker's loop in the test's own process, with the test in the front's place."""

import argparse
import contextlib
import itertools
import os
import uuid
from collections import Counter, defaultdict

import msgspec
import zmq

from hotseat_engine.config.options import Options, add_flags
from hotseat_engine.ipc.heartbeat import HeartbeatWriter
from hotseat_engine.ipc.messages import Generate, Resize, SamplingParams, Stepped, ToFront
from hotseat_engine.ipc.vocabulary import read_vocabulary
from hotseat_engine.worker.loop import WorkerLoop
from hotseat_engine.worker.pooling_loop import PoolingLoop
from hotseat_engine.worker.pooling_runner import PoolingRunner
from hotseat_engine.worker.runner import Runner
from hotseat_shared.linux.memory_file import memory_file


class Worker:
    def __init__(self, setup, loop, link, heartbeat_fd):
        self.setup, self.loop, self._link, self.heartbeat_fd = setup, loop, link, heartbeat_fd
        self.footprint = setup.footprint
        self.verdicts, self.steps, self.stats = [], 0, None
        self.copied, self.pooled = Counter(), []
        self._requests = itertools.count()

    def send(self, order):
        self._link.send(msgspec.msgpack.encode(order))

    def order(self, prompt, count, sampling=None, *, stop=(), logits_params=None):
        limit = len(prompt) + count
        return Generate(
            next(self._requests),
            prompt,
            limit,
            frozenset(stop),
            sampling or SamplingParams(),
            0,
            logits_params,
        )

    def tokens(self):
        """Returns the tokens that the worker has reported since the last call."""
        tokens = []
        while self._link.poll(0):
            if isinstance(message := msgspec.msgpack.decode(self._link.recv(), type=ToFront), Stepped):
                self.verdicts += message.verdicts
                tokens += message.tokens
                self.pooled += message.pooled
                self.copied.update(message.copied)
                self.stats = message.stats
        return tokens

    def answers(self, orders, between_steps=lambda: None):
        """Steps until every order has finished, and returns each one's `Token`s."""
        made = defaultdict(list)
        for order in orders:
            self.send(order)
        while not all(made[order.request_id] and made[order.request_id][-1].finish for order in orders):
            self.steps += self.loop.step()
            for token in self.tokens():
                made[token.request_id].append(token)
            between_steps()
        return [made[order.request_id] for order in orders]


@contextlib.contextmanager
def worker_with(setup, vocabulary=None):
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, heartbeat := memory_file("heartbeat"))
        ours, theirs = (stack.enter_context(zmq.Context.instance().socket(zmq.PAIR)) for _ in range(2))
        ours.hwm = theirs.hwm = ours.linger = theirs.linger = 0
        ours.bind(address := f"inproc://{uuid.uuid4()}")
        theirs.connect(address)
        writer = HeartbeatWriter(heartbeat)
        if setup.spec.pooler:
            loop = PoolingLoop(theirs, setup, PoolingRunner(setup, heartbeat=writer), writer)
        else:
            loop = WorkerLoop(theirs, setup, Runner(setup, heartbeat=writer), writer, vocabulary)
        stack.callback(loop.runner.close)
        worker = Worker(setup, loop, ours, heartbeat)
        worker.send(Resize(setup.largest_grant))
        yield worker


def options_of(model, *flags):
    parser = argparse.ArgumentParser()
    add_flags(parser)
    arguments = vars(parser.parse_args([str(model), *flags]))
    del arguments["named_model"]
    return Options(**arguments)


@contextlib.contextmanager
def worker_of(model, *flags):
    # This import takes seconds, so only its users pay for it.
    from hotseat_engine.front.prepare import prepare

    with contextlib.ExitStack() as stack:
        stack.callback(os.close, image := memory_file("image"))
        setup = prepare(options_of(model, "--device=cpu:256Mi", *flags), [image], lambda _: None).setup
        stack.callback(os.close, setup.vocabulary_fd)
        yield stack.enter_context(worker_with(setup, read_vocabulary(setup.vocabulary_fd)))
