"""Tiny pooling models as a worker gets them, and the rows that they should give."""

import random

import numpy as np

from hotseat_engine.config.sizing import checkpoint_of
from hotseat_engine.scheduler.text_queue import TextBatch
from hotseat_engine.selftest.random_model import setup_for
from tests.engine.pooled import pooled
from tests.engine.worker.inprocess import options_of

LIMITS = {"max_model_len": 128, "max_num_seqs": 8, "max_batch_tokens": 32}


def setup_of(folder, device="cpu", *flags, **limits):
    checkpoint = checkpoint_of(options_of(folder, *flags))
    files = [str(folder / file) for file in checkpoint.weight_files]
    return setup_for(checkpoint.spec, files, device, **LIMITS | limits)


def texts_of(*lengths):
    """No text has a token below 10."""
    return [random.Random(index).choices(range(10, 200), k=length) for index, length in enumerate(lengths)]


def rows_of(runner, texts):
    """Runs the texts in one step."""
    tokens = np.concatenate(texts, dtype=np.int32)
    batch = TextBatch(tokens.tobytes(), list(map(len, texts)), bytes(len(tokens)), [0] * len(texts))
    return np.frombuffer(runner.run(batch, runner.model.layers), np.float32).reshape(len(texts), -1)


def each_alone(folder, texts):
    """What each text gives in a step of its own, without a worker."""
    checkpoint = checkpoint_of(options_of(folder))
    return np.concatenate([pooled(checkpoint, [text]) for text in texts])
