"""The checks and timings of a loaded model, each a row of the selftest's table."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from hotseat_engine.ipc.messages import SamplingParams
from hotseat_engine.ipc.worker_setup import WorkerSetup
from hotseat_engine.scheduler.batch import ScheduledChunk
from hotseat_engine.selftest.gauges import median_time, memory_used
from hotseat_engine.selftest.kernel_rows import Ceilings
from hotseat_engine.selftest.table import Row, duration
from hotseat_engine.worker.execution.warmup import graph_error
from hotseat_engine.worker.runner import Runner
from hotseat_engine.worker.sampling.sampler import sample
from hotseat_kernels.checks.trials import TOLERANCE, distance
from hotseat_kernels.reference.kernels import REFERENCE
from hotseat_shared.sizes import format_size


def timed_tokens(setup: WorkerSetup) -> int:
    """The KV that the largest timed step needs: a full batch of sequences, each as long as one prefill."""
    footprint = setup.footprint
    return footprint.max_num_seqs * footprint.blocks_for(setup.max_batch_tokens) * footprint.block_size


class Checks:
    """Drives a loaded `Runner` through paging, sampling, timed steps and a sleep. Read `rows` first."""

    def __init__(self, setup: WorkerSetup, runner: Runner, ceilings: Ceilings) -> None:
        self._setup = setup
        self._ceilings = ceilings
        self._runner = runner
        self._model = runner.model
        self._on_gpu = setup.device != "cpu"
        self._length = min(setup.footprint.max_model_len, setup.max_batch_tokens)
        self._prompt = [(7 * i * i + 3) % setup.spec.vocab_size for i in range(self._length)]

    def rows(self) -> Iterator[Row]:
        footprint = self._runner.footprint
        self._runner.resize(footprint.awake(max(footprint.max_model_len, timed_tokens(self._setup))))
        if self._on_gpu:
            yield from self._fast_paths()
        yield from self._paging()
        yield from self._sampler()
        yield from self._speed()
        yield from self._sleep()

    def _fast_paths(self) -> Iterator[Row]:
        model, problem, footprint = self._model, self._runner.problem, self._runner.footprint
        in_use = "kernels and graphs" if self._setup.fast_kernels else "the reference kernels"
        yield Row("start", problem.message if problem else f"{in_use} are in use", problem is None)
        for name in ("overhead", "activations"):
            booked, estimate = getattr(footprint, name), getattr(self._setup.footprint, name)
            yield Row(name, f"{format_size(booked)}, estimated {format_size(estimate)}", booked <= estimate)
        if (kernels := model.kernels) is REFERENCE:
            return
        fused = self._whole_prompt()
        model.kernels = REFERENCE
        plain = self._whole_prompt()
        model.kernels = kernels
        yield self._close("model against the plain path", distance([fused], [plain]))
        if model.graphs is not None:
            error = max(
                graph_error(model, shape, footprint.max_model_len) for shape in model.graphs.step.shapes
            )
            yield self._close("graph against eager", error)

    def _paging(self) -> Iterator[Row]:
        whole, table, cut = self._whole_prompt(), self._table(1)[::-1], self._length // 3
        self._model.logits([ScheduledChunk(self._prompt[:cut], 0, table, None)])
        self._model.logits([ScheduledChunk(self._prompt[cut:-1], cut, table, None)])
        stepwise = self._model.logits(
            [ScheduledChunk(self._prompt[-1:], self._length - 1, table, SamplingParams())]
        )
        yield self._close("chunks and a decode against one prefill", distance([stepwise], [whole]))

    def _sampler(self) -> Iterator[Row]:
        draws, odds = 4000, torch.tensor([0.1, 0.4, 0.05, 0.3, 0.15])
        logits = odds.log().to(self._model.arena.memory.device).expand(draws, -1)
        samplings = [SamplingParams(temperature=1.0, top_p=0.8)] * draws
        tokens = sample(logits, samplings, list(range(draws)))
        expected = [0.0, 0.4 / 0.85, 0.0, 0.3 / 0.85, 0.15 / 0.85]
        error = max(abs(tokens.count(token) / draws - share) for token, share in enumerate(expected))
        yield Row("sampled shares against top-p's", f"off by {error:.3f}", error < 0.03)
        if (kernels := self._model.kernels).sample is not REFERENCE.sample:
            rows = min(self._setup.footprint.max_num_seqs, draws)
            own = sample(logits[:rows], samplings[:rows], list(range(rows)), kernels)
            yield Row("sampled tokens against the plain path", f"{rows} draws", own == tokens[:rows])

    def _speed(self) -> Iterator[Row]:
        model, most = self._model, self._setup.footprint.max_num_seqs
        prompt = [ScheduledChunk(self._prompt, 0, self._table(0), SamplingParams())]
        seconds = self._median(lambda: self._runner.run(prompt))
        yield Row(f"prefill of {self._length}", f"{duration(seconds)}, {self._length / seconds:.0f} tokens/s")
        # Fill the cache with noise, which takes as long to attend to as real KV.
        model.decoder.cache[: model.blocks].normal_()
        for count in sorted({1, min(16, most), most}):
            yield self._decode_speed("decode", count, SamplingParams())
        # A random model's logits are nearly flat, which is the sampler's worst case.
        yield self._decode_speed("top-p decode", most, SamplingParams(temperature=1.0, top_p=0.9))
        prefill = self._length // 2 - most // 2
        yield self._decode_speed(f"prefill of {prefill} and decode", most // 2, SamplingParams(), prefill)

    def _decode_speed(self, name: str, count: int, sampling: SamplingParams, prefill: int = 0) -> Row:
        chunks = [ScheduledChunk([i], self._length - 1, self._table(i), sampling) for i in range(count)]
        if prefill:
            chunks.append(ScheduledChunk(self._prompt[:prefill], 0, self._table(count), sampling))
        seconds = self._median(lambda: self._runner.run(chunks))
        result = f"{duration(seconds)}, {(count + prefill) / seconds:.0f} tokens/s"
        if self._model.graphs is not None and not sampling.temperature:
            result += f"; eager {duration(self._median(lambda: self._model.logits(chunks, eager=True)))}"
        footprint, spec = self._setup.footprint, self._setup.spec
        item, head = self._model.decoder.cache.itemsize, spec.vocab_size * spec.hidden_size
        # The embedding is as large as the head, and is hardly read.
        layers = footprint.weights // item - 2 * head
        moved = (layers + head) * item + count * footprint.blocks_for(self._length) * footprint.block_bytes
        operations = 2 * ((count + prefill) * layers + len(chunks) * head)
        result += (
            f", floor {duration(max(moved / self._ceilings.moved, operations / self._ceilings.operations))}"
        )
        return Row(f"{name} of {count} at length {self._length}", result)

    def _sleep(self) -> Iterator[Row]:
        runner, footprint = self._runner, self._runner.footprint
        before = self._whole_prompt()
        held, used = self._model.arena.size, memory_used(on_gpu=self._on_gpu)
        runner.resize(footprint.overhead)
        returned = used - memory_used(on_gpu=self._on_gpu)
        result = f"{format_size(max(returned, 0))} of {format_size(held)}"
        yield Row("sleep returns the memory", result, returned >= 0.9 * held)
        runner.resize(footprint.minimum)
        yield Row("same logits after a wake", "bit for bit", torch.equal(before, self._whole_prompt()))

    def _whole_prompt(self) -> Tensor:
        return self._model.logits([ScheduledChunk(self._prompt, 0, self._table(0), SamplingParams())]).cpu()

    def _table(self, sequence: int) -> list[int]:
        blocks = self._setup.footprint.blocks_for(self._length)
        return list(range(1 + sequence * blocks, 1 + (sequence + 1) * blocks))

    def _close(self, name: str, error: float) -> Row:
        return Row(name, f"off by {error:.1e}", error <= TOLERANCE[self._model.decoder.cache.dtype])

    def _median(self, work: Callable[[], object]) -> float:
        return median_time(work, on_gpu=self._on_gpu)
