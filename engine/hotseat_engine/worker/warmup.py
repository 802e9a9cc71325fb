"""What a GPU does before it serves: checks its fast paths, and rehearses its largest steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from hotseat_engine.contract import Problem
from hotseat_engine.core.batch import Piece, Sampling
from hotseat_engine.core.messages import Generate, Steering
from hotseat_engine.core.setup import Setup
from hotseat_engine.models.decoder import Decoder
from hotseat_engine.worker.fallback import fall_back
from hotseat_engine.worker.graphs import DecodeGraphs, PaddedStep, padding
from hotseat_engine.worker.guide import Guide
from hotseat_engine.worker.model import Model
from hotseat_engine.worker.steering import pick
from hotseat_engine.worker.trials import trials_of
from hotseat_kernels.interface import Kernels
from hotseat_kernels.trials import TOLERANCE, distance
from hotseat_kernels.twins import TWINS


class Mismatch(Exception):
    """A fast path gave other numbers than the plain one."""


def speed_up(setup: Setup, model: Model) -> Problem | None:
    """Gives the model the kernels, and then the graphs, that prove right. Returns why it lacks either."""
    # Whatever stops a fast path, such as a GPU that Triton cannot compile for, the plain one may still serve.
    # An error that has poisoned the context comes back at the next call, and ends the worker.
    try:
        with _on_every_rank(model.decoder):
            kernels = _checked_kernels(model.decoder)
        model.kernels = kernels
    except Exception as error:
        return fall_back("KernelsFailed", "serving with plain torch, without Triton kernels or graphs", error)
    if not setup.enforce_eager:
        try:
            with _on_every_rank(model.decoder):
                model.graphs = graphs = DecodeGraphs(_padded_steps(setup, model))
            # All ranks get the same logits, and so the same verdicts.
            for width, step in graphs.steps.items():
                for size in step.sizes:
                    off = graph_error(model, size, setup.footprint.max_model_len, width)
                    _require(f"the graph for {size} of width {width}", off, model.decoder)
        except Exception as error:
            model.graphs = None
            return fall_back("GraphsFailed", "serving without CUDA graphs", error)
    return None


def _padded_steps(setup: Setup, model: Model) -> list[PaddedStep]:
    footprint, budget = setup.footprint, setup.max_batch_tokens
    # Padding must fit in its one block.
    widest = min(footprint.block_size, footprint.max_model_len, budget)
    return [
        PaddedStep(
            model.decoder,
            model.kernels,
            min(footprint.max_num_seqs, budget // width),
            footprint.max_model_len,
            width,
        )
        for width in {1, 1 + setup.spec.draft_tokens}
        if width <= widest
    ]


@contextmanager
def _on_every_rank(decoder: Decoder) -> Iterator[None]:
    """Raises on all ranks if its body did on any, since their steps must take the same path."""

    def failures(own: int) -> float:
        return decoder.collectives.all_reduce(decoder.cache.new_full((1,), own)).item()

    try:
        yield
    except Exception:
        failures(1)
        raise
    if failures(0):
        raise Mismatch("another rank's check failed, and its log says why")


def graph_error(model: Model, size: int, max_model_len: int, width: int = 1) -> float:
    """How far a decode step of `size` sequences is from the same step run eagerly. Overwrites blocks.

    Only sequences with blocks of their own count, and the rest is padding. Those that share a block race to
    write it, with values that a ring's sum has rounded differently, and that can change a choice of experts.
    """
    decoder = model.decoder
    if state := list(range(2, 2 + decoder.plan.state_blocks)):
        # There may be room for just one state.
        pieces = [Piece(_tokens(model, size + 2, width), 2, [1, 1], Sampling(), state=state)]
    else:
        own = range(1, min(model.blocks, 9, size + 1))
        decoder.cache[: own.stop].normal_()
        pieces = [
            _piece(model, _tokens(model, size + block, width), min(37 * block, max_model_len), block)
            for block in own
        ]
    padded = [padding(width)] * (size - len(pieces)) + [replace(piece, drafts=width - 1) for piece in pieces]

    def step(*, eager: bool) -> Tensor:
        if state:
            # Anew, since a step advances it.
            model.logits([Piece(_tokens(model, size, 2), 0, [1], None, state=state)])
        return model.logits(padded, eager=eager)[-len(pieces) * width :].clone()

    # The graph goes first, so that it cannot lean on what the eager step has written.
    return distance([step(eager=False)], [step(eager=True)])


def rehearse(setup: Setup, model: Model) -> None:
    """Runs the steps that need the most memory, and each of the sampler's paths."""
    model.decoder.cache[0].zero_()
    # Nearly flat, so that top-p must sort the whole vocabulary.
    order = Generate(0, [0, 0], 3, frozenset([0]), Sampling(temperature=1e3, top_p=0.99, min_p=1e-9))
    guide = Guide(order, Steering(1, {0: 1.0}, 1.0, 1.0, 2.0, min_tokens=2, logprobs=20))
    for pieces in _largest_steps(setup, model):
        # Where states share block 0 with KV, each is noise to the other.
        logits = model.logits(pieces).nan_to_num_(0, 0, 0)
        pick(logits, [Piece([0], 0, [0], order.sampling)] * len(logits), [guide] * len(logits))
        if drafter := setup.spec.drafter:
            states = (
                None if drafter.role == "model" else torch.cat([model.states(i) for i in range(len(pieces))])
            )
            model.draft([replace(piece, drafts=0) for piece in pieces], states)


def _largest_steps(setup: Setup, model: Model) -> Iterator[list[Piece]]:
    longest, budget = setup.footprint.max_model_len, setup.max_batch_tokens
    sequences = min(setup.footprint.max_num_seqs, budget)

    def ending(count: int, length: int) -> Piece:
        return _piece(model, [0] * count, length, 0)

    # The longest sequence decoding beside the most others, then the most tokens in the fewest pieces and
    # in the most.
    yield [ending(1, longest)] + [ending(1, min(longest, 256))] * (sequences - 1)
    counts = [min(longest, budget - start) for start in range(0, budget, longest)]
    yield [ending(count, longest) for count in counts[:sequences]]
    share, extra = divmod(budget, sequences)
    counts = [min(share + (index < extra), longest) for index in range(sequences)]
    yield [replace(ending(count, count), drafts=min(count - 1, setup.spec.draft_tokens)) for count in counts]


def _tokens(model: Model, first: int, count: int) -> list[int]:
    return [token % model.decoder.spec.vocab_size for token in range(first, first + count)]


def _piece(model: Model, tokens: list[int], length: int, block: int) -> Piece:
    """The end of a sequence whose every block is the same one."""
    return Piece(tokens, length - len(tokens), [block] * -(-length // model.decoder.block_size), Sampling())


def _checked_kernels(decoder: Decoder) -> Kernels:
    from hotseat_kernels.fused import FUSED

    for name, trial in trials_of(decoder, decoder.cache.device):
        _require(name, distance(trial(FUSED), trial(TWINS)), decoder)
    return FUSED


def _require(name: str, error: float, decoder: Decoder) -> None:
    if error > TOLERANCE[decoder.cache.dtype]:
        raise Mismatch(f"{name} is off by {error:.2g}")
