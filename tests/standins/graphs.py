"""A stand-in for CUDA graphs, for a worker whose device is the CPU."""

import os

from hotseat_engine.worker.execution.graphs import Graphs, PaddedStep
from tests.sabotage import SABOTEUR


def environment(sabotage):
    """Has the saboteur give real workers these graphs, so that they run ahead whenever tokens are `late`."""
    path = os.pathsep.join([sabotage.environment["PYTHONPATH"], str(SABOTEUR.parents[2])])
    return sabotage.environment | {"STANDIN_GRAPHS": "1", "PYTHONPATH": path}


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
