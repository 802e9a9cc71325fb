"""A real worker's loop in the test's own process, with the test in the front's place."""

import argparse
import contextlib
import itertools
import os
from collections import defaultdict

import msgspec
import zmq

from hotseat_engine.core.batch import Sampling
from hotseat_engine.core.grammar import read_vocabulary
from hotseat_engine.core.messages import Generate, Load, Resize, Stepped, ToFront
from hotseat_engine.front.channel import new_address
from hotseat_engine.front.prepare import prepare
from hotseat_engine.options import Options, add_flags
from hotseat_engine.worker.loop import Loop
from hotseat_engine.worker.peers import ALONE


class Worker:
    def __init__(self, prepared, loop, link):
        self.prepared, self.loop, self._link = prepared, loop, link
        self.footprint = prepared.setup.footprint
        self.verdicts, self.steps = [], 0
        self._requests = itertools.count()

    def send(self, order):
        self._link.send(msgspec.msgpack.encode(order))

    def order(self, prompt, count, sampling=None, *, stop=(), steering=None):
        limit = len(prompt) + count
        return Generate(
            next(self._requests), prompt, limit, frozenset(stop), sampling or Sampling(), 0, steering
        )

    def answers(self, orders, between_steps=lambda: None):
        """Each order's `Token`s."""
        made = defaultdict(list)
        for order in orders:
            self.send(order)
        while not all(made[order.request] and made[order.request][-1].finish for order in orders):
            self.steps += self.loop.advance()
            while self._link.poll(0):
                if isinstance(message := msgspec.msgpack.decode(self._link.recv(), type=ToFront), Stepped):
                    self.verdicts += message.verdicts
                    for token in message.tokens:
                        made[token.request].append(token)
            between_steps()
        return [made[order.request] for order in orders]


@contextlib.contextmanager
def worker_of(model, *flags):
    parser = argparse.ArgumentParser()
    add_flags(parser)
    arguments = vars(parser.parse_args([str(model), "--device=cpu:256Mi", *flags]))
    del arguments["named_model"]
    with contextlib.ExitStack() as stack:
        image, pulse = os.memfd_create("image"), os.memfd_create("pulse")
        prepared = prepare(Options(**arguments), [image], lambda _: None)
        for descriptor in (image, pulse, prepared.setup.vocabulary_fd):
            stack.callback(os.close, descriptor)
        ours, theirs = (stack.enter_context(zmq.Context.instance().socket(zmq.PAIR)) for _ in range(2))
        ours.hwm = theirs.hwm = ours.linger = theirs.linger = 0
        ours.bind(address := f"inproc://{new_address()}")
        theirs.connect(address)
        vocabulary = read_vocabulary(prepared.setup.vocabulary_fd)
        worker = Worker(prepared, Loop(theirs, Load(prepared.setup, pulse, -1, ""), ALONE, vocabulary), ours)
        worker.send(Resize(prepared.setup.largest_grant))
        yield worker
