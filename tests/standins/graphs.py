"""A stand-in for CUDA graphs, for a worker whose device is the CPU."""

import contextlib
import os
from unittest import mock

from hotseat_engine.memory.transfers import Download
from hotseat_engine.worker.execution.graphs import Graphs, PaddedStep
from tests.sabotage import SABOTEUR

# Under this fault, a worker that has graphs runs ahead whenever it may.
LATE = {"when": "tokens", "late": True}


def environment(sabotage, model=""):
    """Has the saboteur give real workers these graphs, if their model has `model` in its path."""
    path = os.pathsep.join([sabotage.environment["PYTHONPATH"], str(SABOTEUR.parents[2])])
    return sabotage.environment | {"STANDIN_GRAPHS": model, "PYTHONPATH": path}


@contextlib.contextmanager
def running_ahead(worker):
    """Gives a worker graphs, and tokens that are slow to arrive. Some step must then be fed."""
    runner, footprint = worker.loop.runner, worker.footprint
    graphs = Uncaptured(runner.model, footprint.max_num_seqs, footprint.max_model_len)
    with (
        mock.patch.object(runner.model, "graphs", graphs),
        mock.patch.object(Download, "arrived", lambda _: False),
        mock.patch.object(runner, "forward", wraps=runner.forward) as forward,
    ):
        yield
    assert any(call.args[2] is not None for call in forward.call_args_list)


class Uncaptured(Graphs):
    """Each shape computes from the inputs that a capture would have fixed."""

    def __init__(self, model, max_num_seqs=4, max_model_len=64):
        self.step = PaddedStep(model.decoder, model.kernels, max_num_seqs, max_model_len)
        self._inputs = {shape: self.step.load_padding(shape) for shape in self.step.shapes}
        self.replayed = set()

    def replay(self, shape):
        self.replayed.add(shape)
        self.step.compute(self._inputs[shape])
        return self.step.output
