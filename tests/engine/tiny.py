"""Tiny random models, and a small scheduler to drive a runner with."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch
from msgspec.structs import replace

from hotseat_engine.ipc.messages import SamplingParams
from hotseat_engine.models.decoder import Decoder
from hotseat_engine.models.weights import image_parts
from hotseat_engine.scheduler.batch import BlockCopy, ScheduledChunk
from hotseat_engine.selftest.random_model import llama_shaped, setup_for, write_weights
from hotseat_engine.worker.execution.model import LoadedModel

GREEDY = SamplingParams()
# Groups of 3 and heads of 24: neither is a power of two.
TINY = {"vocab": 211, "hidden": 48, "inner": 80, "layers": 2, "heads": 3, "kv_heads": 1, "head_dim": 24}
LIMITS = {"max_model_len": 64, "max_num_seqs": 4, "max_batch_tokens": 24}


def tiny_setup(folder, device="cpu", dtype="float32", shape=None, limits=None, **fields):
    spec = llama_shaped(dtype, **TINY | (shape or {}))
    return replace(setup_for(spec, write_weights(spec, folder), device, **LIMITS | (limits or {})), **fields)


def setup_of(folder, dtype="float32", device="cpu", limits=None, **options):
    # This import takes seconds, which most users of this module would pay in a process of their own.
    from hotseat_engine.checkpoint.inspect import inspect

    checkpoint = inspect(str(folder), "main", dtype, **options)
    files = [str(checkpoint.source.path(file)) for file in checkpoint.weight_files]
    limits = {"max_model_len": 256, "max_num_seqs": 3, "max_batch_tokens": 256} | (limits or {})
    return setup_for(checkpoint.spec, files, device, **limits)


def in_threads(ranks, work):
    """What `work` returns for each rank, given the rank and its collectives."""
    barrier, posted = threading.Barrier(ranks), [None] * ranks

    def run(rank):
        def all_gather(x):
            assert x.is_contiguous()
            posted[rank] = x
            barrier.wait()
            gathered = torch.stack(posted)
            barrier.wait()
            return gathered

        try:
            return work(
                rank, SimpleNamespace(all_gather=all_gather, all_reduce=lambda x: all_gather(x).sum(0))
            )
        except threading.BrokenBarrierError:
            return None
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(run, range(ranks)))


def on_ranks(setup, work, drafter_files=()):
    """What `work` returns for each rank's model. Ranks are threads here, and their blocks begin as NaN."""
    footprint = setup.footprint

    def run(rank, collectives):
        spec = setup.spec.for_rank(rank)
        memory = torch.zeros(footprint.arena(footprint.maximum), dtype=torch.uint8)
        memory[footprint.weights :] = 255
        for offset, part in image_parts(spec, setup.weight_files, drafter_files):
            memory[offset : offset + len(part)] = part
        decoder = Decoder(spec, memory, footprint.block_size, collectives, setup.slots)
        arena = SimpleNamespace(memory=memory, size=len(memory))
        return work(LoadedModel(decoder, arena, None, footprint.weights, None))

    return in_threads(setup.spec.shard.ranks, run)


def prompts(*lengths):
    return [
        [(31 * i + 7 * j * j + 5) % TINY["vocab"] for j in range(length)] for i, length in enumerate(lengths)
    ]


def with_host_kv(setup, blocks):
    footprint = setup.footprint
    return replace(setup, footprint=replace(footprint, host_kv=blocks * footprint.block_bytes))


def next_after_a_sleep(runner, start):
    """The token after `start`, whose two blocks of KV are moved down, to the host, and back elsewhere."""
    runner.resize(runner.footprint.maximum)
    runner.run([ScheduledChunk(start[:16], 0, [4], None)])
    runner.run([ScheduledChunk(start[16:-1], 16, [4, 1], None)])
    runner.copy_blocks([BlockCopy("offload", 1, 0), BlockCopy("shift", 4, 1), BlockCopy("offload", 1, 1)])
    runner.resize(runner.footprint.overhead)
    runner.resize(runner.footprint.minimum)
    runner.copy_blocks([BlockCopy("restore", 0, 1), BlockCopy("restore", 1, 2)])
    return runner.run([ScheduledChunk(start[-1:], len(start) - 1, [2, 1], GREEDY)])


def generate(runner, starts, count, *, chunk=6, sampling=GREEDY):
    """Continues all of `starts` together by `count` tokens. Short ones decode while long ones prefill."""
    runner.resize(runner.footprint.maximum)
    sequences, cached = [list(start) for start in starts], [0] * len(starts)
    # The sequences' blocks are interleaved, and descend.
    states = runner.footprint.state_blocks
    blocks = states + runner.footprint.blocks_for(max(map(len, starts)) + count)
    tables = [[1 + i + len(starts) * n for n in reversed(range(blocks))] for i in range(len(starts))]
    while running := [i for i, start in enumerate(starts) if len(sequences[i]) < len(start) + count]:
        chunks, picking = [], []
        for i in running:
            tokens = sequences[i][cached[i] : cached[i] + chunk]
            ends = cached[i] + len(tokens) == len(sequences[i])
            chunks.append(
                ScheduledChunk(
                    tokens,
                    cached[i],
                    tables[i][states:],
                    sampling if ends else None,
                    state=tables[i][:states],
                )
            )
            cached[i] += len(tokens)
            picking += [i] * ends
        for i, token in zip(picking, runner.run(chunks), strict=True):
            sequences[i].append(token)
    return [sequence[len(start) :] for sequence, start in zip(sequences, starts, strict=True)]
