"""What a GPU does before it serves: checks its fast paths, and rehearses its largest steps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor

from hotseat_engine.contract import Problem
from hotseat_engine.ipc.heartbeat import HeartbeatWriter, Phase
from hotseat_engine.ipc.messages import GRAPHS_FAILED, KERNELS_FAILED, Generate, LogitsParams, SamplingParams
from hotseat_engine.ipc.worker_setup import WorkerSetup
from hotseat_engine.models.weights import TORCH_DTYPES
from hotseat_engine.scheduler.batch import ScheduledChunk, TileSpan, TowerLayer, WindowTable
from hotseat_engine.worker.execution.device_model import DeviceModel
from hotseat_engine.worker.execution.fallback import fall_back
from hotseat_engine.worker.execution.features import stripes
from hotseat_engine.worker.execution.graphs import Graphs, PaddedStep, warm_stream
from hotseat_engine.worker.execution.kernel_checks import sampling_trials, trials_of
from hotseat_engine.worker.execution.model import LoadedModel
from hotseat_engine.worker.execution.pooling import LoadedPoolingModel
from hotseat_engine.worker.execution.shapes import Shape
from hotseat_engine.worker.sampling.logits_processor import LogitsProcessor
from hotseat_engine.worker.sampling.pipeline import sample_rows
from hotseat_kernels.checks.lora import fill_slot
from hotseat_kernels.checks.trials import TOLERANCE, distance
from hotseat_kernels.interface.kernels import Kernels
from hotseat_kernels.reference.kernels import REFERENCE


class Mismatch(Exception):
    """A fast path gave other numbers than the plain one."""


def enable_fast_paths(setup: WorkerSetup, model: DeviceModel, heartbeat: HeartbeatWriter) -> Problem | None:
    """Gives the model the kernels, and then the graphs, that prove right. Returns why it lacks either.

    If a fast path fails, as on a GPU that Triton cannot compile for, the plain path may still serve. An error
    that this worker cannot survive is raised, and the front then starts a worker that skips that phase.
    """
    heartbeat.enter(Phase.KERNELS)
    try:
        with _on_every_rank(model):
            kernels = _checked_kernels(setup, model, heartbeat.tick)
    except Exception as error:
        return _without_kernels(model, error)
    model.kernels = kernels
    # A pooling model's steps are too long to gain from a graph.
    if setup.enforce_eager or not isinstance(model, LoadedModel):
        return None
    # If a graph's buffer were cut from a trial's cached segment, a sleeping model would keep all of that.
    torch.cuda.empty_cache()
    sequences, longest = setup.footprint.max_num_seqs, setup.footprint.max_model_len
    try:
        step = PaddedStep(model.decoder, kernels, sequences, longest, setup.max_batch_tokens)
        stream = warm_stream(step, heartbeat.tick)
    except Exception as error:
        if setup.ranks > 1:
            # The other ranks are left waiting in the step's collectives.
            raise
        return _without_kernels(model, error)

    heartbeat.enter(Phase.GRAPHS)
    try:
        with _on_every_rank(model):
            model.graphs = Graphs(step, stream, heartbeat.tick)
    except Exception as error:
        return _without_graphs(model, error)
    try:
        for shape in step.shapes:
            name = f"the graph for {shape.tokens} tokens" + (" with prefills" if shape.prefills else "")
            _require(name, graph_error(model, shape, longest), model)
            heartbeat.tick()
    except Exception as error:
        # All ranks get the same logits, and so the same verdicts. Any other error may be this rank's alone.
        if setup.ranks > 1 and not isinstance(error, Mismatch):
            raise
        return _without_graphs(model, error)
    return None


def _without_kernels(model: DeviceModel, error: Exception) -> Problem:
    # If the error has poisoned the context, this raises it again.
    torch.cuda.synchronize()
    model.kernels = REFERENCE
    return fall_back(KERNELS_FAILED, "serving with plain torch, without Triton kernels or graphs", error)


def _without_graphs(model: LoadedModel, error: Exception) -> Problem:
    torch.cuda.synchronize()
    model.graphs = None
    return fall_back(GRAPHS_FAILED, "serving without CUDA graphs", error)


@contextmanager
def _on_every_rank(model: DeviceModel) -> Iterator[None]:
    """Raises on all ranks if its body did on any, since their steps must take the same path."""

    def failures(own: int) -> float:
        count = model.arena.memory.new_full((1,), own, dtype=TORCH_DTYPES[model.network.spec.dtype])
        return model.network.collectives.all_reduce(count).item()

    try:
        yield
    except Exception:
        failures(1)
        raise
    if failures(0):
        raise Mismatch("another rank's check failed, and its log says why")


def graph_error(model: LoadedModel, shape: Shape, max_model_len: int) -> float:
    """Returns how far the graph of this shape is from the eager step of that shape. It overwrites KV blocks.

    Only sequences with blocks of their own count, and the rest is padding. Those that share a block race to
    write it, with values that a ring's sum has rounded differently, and that can change a choice of experts.
    """
    decoder, width = model.decoder, 1 + model.decoder.spec.draft_tokens
    # A chunk's tokens have to fit in its one block.
    longest = min(decoder.block_size, max_model_len)
    prompt = [min(longest, shape.tokens // 2)] if shape.prefills else []
    decode = min(longest, width, shape.tokens - sum(prompt))
    slot = _random_adapter(model)

    def checked(count: int, length: int, block: int) -> ScheduledChunk:
        chunk = _chunk(model, _tokens(model, shape.tokens + block, count), length, block)
        return replace(chunk, drafts=count - 1 if count <= width else 0, adapter=slot * (block % 2))

    if state := list(range(2, 2 + decoder.plan.state_blocks)):
        # There may be room for just one state, so a prompt and a decode take turns.
        steps = [[replace(checked(count, 2 + count, 1), state=state)] for count in (*prompt, decode)]
    else:
        counts = prompt + [decode] * ((shape.tokens - sum(prompt)) // decode)
        own = range(1, 1 + min(len(counts), shape.decodes, model.blocks - 1, 8))
        # Without this bit of each byte the numbers are below 2, even to a layer that reads them as fp8.
        decoder.cache[: own.stop].normal_().view(torch.uint8).bitwise_and_(0xBF)
        steps = [[checked(counts[block - 1], min(37 * block, max_model_len), block) for block in own]]
    # A sequence's tables share its one block, so in a step one layer overwrites what another has read.
    before = decoder.cache[: 1 + len(steps[0])].clone() if decoder.plan.windows else None

    def run(chunks: list[ScheduledChunk], *, eager: bool) -> Tensor:
        if before is not None:
            decoder.cache[: len(before)].copy_(before)
        if state:
            # The recurrent state is made again for each run, since a step advances it.
            first = replace(_chunk(model, _tokens(model, 0, 2), 2, 1), sampling=None, state=state)
            model.logits([first], eager=True)
        return model.logits(chunks, eager=eager, shape=shape)

    # The graph goes first, so that it cannot lean on what the eager step has written.
    return max(distance([run(chunks, eager=False)], [run(chunks, eager=True)]) for chunks in steps)


@contextmanager
def _layer_by_layer(model: LoadedModel, progress: Callable[[], None]) -> Iterator[None]:
    """Reports each branch of a layer that the GPU has finished, since a whole step may take minutes."""
    kernels = model.kernels

    def add_norm(
        residual: Tensor, update: Tensor, scale: float, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        torch.cuda.synchronize()
        progress()
        return kernels.add_norm(residual, update, scale, weight, eps)

    model.kernels = replace(kernels, add_norm=add_norm)
    try:
        yield
    finally:
        model.kernels = kernels


def rehearse(setup: WorkerSetup, model: DeviceModel, progress: Callable[[], None]) -> None:
    """Runs the steps that need the most memory."""
    if isinstance(model, LoadedModel):
        _rehearse_generation(setup, model, progress)
    elif isinstance(model, LoadedPoolingModel):
        model.rehearse(setup, progress)


def _rehearse_generation(setup: WorkerSetup, model: LoadedModel, progress: Callable[[], None]) -> None:
    """Its steps also take each of the sampler's paths."""
    model.decoder.cache[0].zero_()
    request = Generate(0, [0, 0], 3, frozenset([0]), SamplingParams(temperature=1.0, top_p=0.99, min_p=1e-9))
    processor = LogitsProcessor(request, LogitsParams(1, {0: 1.0}, 1.0, 1.0, 2.0, min_tokens=2, logprobs=20))
    slot = _random_adapter(model)
    with _largest_tile(model, progress) as tile, _layer_by_layer(model, progress):
        for plain in _largest_steps(setup, model):
            chunks = [replace(chunk, adapter=slot, spans=_filled(chunk, tile)) for chunk in plain]
            # Recurrent states and KV overwrite each other in block 0, so the logits may not be numbers.
            logits = model.logits(chunks, eager=True).nan_to_num_(0, 0, 0)
            decode = ScheduledChunk([0], 0, [0], request.sampling)
            sample_rows(logits, [decode] * len(logits), [processor] * len(logits), model.kernels).finish()
            if drafter := setup.spec.drafter:
                states = (
                    None
                    if drafter.role == "model"
                    else torch.cat([model.states(i) for i in range(len(chunks))])
                )
                model.draft([replace(chunk, drafts=0) for chunk in chunks], states)


def _largest_steps(setup: WorkerSetup, model: LoadedModel) -> Iterator[list[ScheduledChunk]]:
    longest, budget = setup.footprint.max_model_len, setup.max_batch_tokens
    sequences = min(setup.footprint.max_num_seqs, budget)

    def ending(count: int, length: int) -> ScheduledChunk:
        return _chunk(model, [0] * count, length, 0)

    # First the longest sequence decodes in a full batch. Then a full budget of tokens comes in the fewest
    # chunks, and then in the most.
    yield [ending(1, longest)] + [ending(1, min(longest, 256))] * (sequences - 1)
    counts = [min(longest, budget - start) for start in range(0, budget, longest)]
    yield [ending(count, longest) for count in counts[:sequences]]
    share, extra = divmod(budget, sequences)
    counts = [min(share + (index < extra), longest) for index in range(sequences)]
    yield [replace(ending(count, count), drafts=min(count - 1, setup.spec.draft_tokens)) for count in counts]
    if (tower := setup.spec.tower) and setup.spec.whole_tiles and tower.max_tokens > budget:
        yield [ending(min(tower.max_tokens, longest), longest)]


@contextmanager
def _largest_tile(model: LoadedModel, progress: Callable[[], None]) -> Iterator[TileSpan | None]:
    """Runs the vision tower, if there is one, and gives a span that has the features."""
    if not (model.features and (tower := model.decoder.tower)):
        yield None
        return
    key, size = b"rehearsal", tower.spec.largest
    for index in range(max(tower.depth, 1)):
        model.features.run(TowerLayer(key, index, None if index else stripes(size)), model.kernels)
        torch.cuda.synchronize()
        progress()
    # The tower and the decoder take turns with the same memory, so the peak is not their sum.
    torch.cuda.empty_cache()
    try:
        yield TileSpan(key, 0, *tower.spec.grid(*size), rope_start=0)
    finally:
        model.features.drop([key])


def _filled(chunk: ScheduledChunk, tile: TileSpan | None) -> list[TileSpan]:
    """Returns copies of the tile that cover a prompt's chunk, of which the last ends with it."""
    if tile is None or len(chunk.tokens) == 1 + chunk.drafts:
        return []
    stops = range(chunk.start + len(chunk.tokens), chunk.start, -tile.stop)
    return [tile._replace(start=stop - tile.stop) for stop in reversed(stops)]


def _random_adapter(model: LoadedModel) -> int:
    """Fills a slot, and returns its number. That is 0 for a model without slots."""
    if not (adapters := model.decoder.adapters):
        return 0
    fill_slot(adapters.weights[0], adapters.sites.values(), rank=1)
    return 1


def _tokens(model: LoadedModel, first: int, count: int) -> list[int]:
    return [token % model.decoder.spec.vocab_size for token in range(first, first + count)]


def _chunk(model: LoadedModel, tokens: list[int], length: int, block: int) -> ScheduledChunk:
    """Returns the last chunk of a sequence of this length, with `block` in every place of its tables."""
    table, windows = [block] * -(-length // model.decoder.block_size), model.decoder.plan.windows
    window = WindowTable(0, table * windows.tables) if windows else None
    return ScheduledChunk(tokens, length - len(tokens), table, SamplingParams(), window=window)


def _checked_kernels(setup: WorkerSetup, model: DeviceModel, progress: Callable[[], None]) -> Kernels:
    from hotseat_kernels.triton.kernels import TRITON

    device = model.arena.memory.device
    trials = trials_of(model.network, device, setup.footprint.max_model_len)
    for name, trial in chain(trials, sampling_trials(setup.spec, device)):
        _require(name, distance(trial(TRITON), trial(REFERENCE)), model)
        progress()
    return TRITON


def _require(name: str, error: float, model: DeviceModel) -> None:
    if error > TOLERANCE[TORCH_DTYPES[model.network.spec.dtype]]:
        raise Mismatch(f"{name} is off by {error:.2g}")
