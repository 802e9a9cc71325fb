"""The GPU worker's own code, on the stand-in driver and runtime, with its kernels interpreted."""

import dataclasses
import json
import os
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import pynvml
import pytest
import torch
from msgspec.structs import replace

from hotseat_engine.errors import Unservable
from hotseat_engine.ipc.heartbeat import HeartbeatWriter, Phase
from hotseat_engine.memory.arena import OutOfMemory
from hotseat_engine.memory.cuda import CudaBacking, enter_context
from hotseat_engine.memory.kv_pool import KvPool
from hotseat_engine.memory.transfers import Download
from hotseat_engine.scheduler.batch import BlockCopy, ScheduledChunk
from hotseat_engine.worker.devices import gpu
from hotseat_engine.worker.execution.copy_rate import CopyRate
from hotseat_engine.worker.execution.graphs import PaddedStep
from hotseat_engine.worker.runner import Runner
from hotseat_kernels.checks.trials import distance
from hotseat_kernels.reference.kernels import REFERENCE
from hotseat_shared.linux.memory_file import memory_file
from tests.engine.tiny import (
    GREEDY,
    generate,
    next_after_a_sleep,
    prompts,
    setup_of,
    tiny_setup,
    with_host_kv,
)
from tests.engine.worker.inprocess import worker_with
from tests.standins import libcuda
from tests.standins.cuda_process import exit_code, in_cuda_process
from tests.standins.cuda_runtime import CONTEXT, PEAK, RESIDENT, UUIDS, Graph, MiB, cuda_runtime

# The interpreter is slow, so most tests take the least model that spans a few chunks.
SHAPE = {"layers": 1, "heads": 1, "vocab": 15_000}
LIMITS = {"max_model_len": 24, "max_num_seqs": 2, "max_batch_tokens": 8}


def gpu_setup(folder, device="cuda:0", **fields):
    return tiny_setup(folder, device, shape=SHAPE, limits=LIMITS, **fields)


def on_the_cpu(setup, starts, count):
    return generate(Runner(replace(setup, device="cpu", image_fd=None, memory_fd=None)), starts, count)


def with_kernels(**replaced):
    from hotseat_kernels.triton import kernels

    return mock.patch.object(kernels, "TRITON", dataclasses.replace(REFERENCE, **replaced))


@in_cuda_process
def test_a_model_generates_through_the_kernels_and_graphs_what_it_does_on_the_cpu(tmp_path):
    setup = tiny_setup(
        tmp_path, UUIDS[1], shape={"heads": 2}, limits={"max_model_len": 32, "max_batch_tokens": 16}
    )
    starts = prompts(14, 1, 8)
    expected = on_the_cpu(setup, starts, 5)
    with cuda_runtime() as runtime, worker_with(setup) as worker:
        runner = worker.loop.runner
        assert (runner.problem, runtime.device) == (None, 1)
        assert [shape.tokens for shape in runner.model.graphs.step.shapes] == [1, 2, 4, 16]
        assert runner.model.kernels is not REFERENCE
        runtime.replays = 0
        with (
            mock.patch.object(Download, "arrived", lambda _: False),
            mock.patch.object(runner, "forward", wraps=runner.forward) as forward,
        ):
            answers = worker.answers([worker.order(start, 5) for start in starts])
        assert [[token.token for token in answer] for answer in answers] == expected
        # Every step replays a graph, and all but the first run ahead. The second has the end of a prompt.
        assert runtime.replays == worker.steps == 6
        assert [call.args[2] is not None for call in forward.call_args_list] == [False] + [True] * 5


def speculate(runner):
    """Three sequences check two drafts twice. Returns the logits of the model and of its drafter."""
    runner.resize(runner.footprint.maximum)
    model, count, results = runner.model, 1 + runner.footprint.state_blocks, []
    for starts in ([0, 0, 0], [1, 2, 3]):
        chunks = []
        for i, start in enumerate(starts):
            block, *state = range(1 + i * count, 1 + (i + 1) * count)
            chunks.append(ScheduledChunk([i, start, 7], start, [block], GREEDY, drafts=2, state=state))
        results.append(model.logits(chunks))
        results.append(model.draft(chunks, torch.cat([model.states(i) for i in range(3)]))[0])
    return results


def assert_speculates_as_on_the_cpu(setup):
    expected = speculate(Runner(replace(setup, device="cpu")))
    # The interpreter is slow, so there are only the largest graphs: one for drafts, and one for mixed steps.
    with cuda_runtime() as runtime, mock.patch("hotseat_engine.worker.execution.shapes._DECODE_SIZES", ()):
        runner = Runner(setup)
        assert runner.problem is None
        runtime.replays = 0
        assert distance(speculate(runner), expected) < 1e-4
        assert runtime.replays == 2


def test_a_recurrent_model_with_experts_checks_drafts_through_the_kernels_and_a_padded_graph(tmp_path):
    # This import is slow, and the other tests would each pay for it in a process of their own.
    from tests.engine.references import add_mtp, save_tiny

    least = dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_experts_per_tok"], 1)
    least |= {
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
        "num_experts": 2,
        "num_hidden_layers": 2,
    }
    save_tiny("qwen3-next", tmp_path, **least, layer_types=["linear_attention", "full_attention"])
    add_mtp(tmp_path)
    limits = {"max_model_len": 8, "max_num_seqs": 4, "max_batch_tokens": 10}
    setup = setup_of(tmp_path, device="cuda:0", limits=limits, draft_tokens=2, mtp=True)
    assert exit_code(assert_speculates_as_on_the_cpu, setup=setup) == 0


@pytest.mark.parametrize("level", [1, 2])
@in_cuda_process
def test_sleep_frees_the_gpu_and_the_same_graphs_serve_after_the_wake(level, tmp_path):
    setup = gpu_setup(tmp_path, sleep_level=level)
    with cuda_runtime() as runtime, mock.patch("hotseat_engine.memory.weight_store._STAGING", MiB):
        runner, driver = Runner(setup), runtime.driver
        footprint = runner.footprint
        assert driver.used == setup.footprint.arena(setup.footprint.minimum)
        assert driver.pinned == (footprint.weights if level == 1 else MiB)
        before = generate(runner, prompts(3), 3)
        for kept in (0, footprint.chunk):
            runner.resize(footprint.overhead + kept)
            assert (driver.used, runtime.cached) == (kept, 0)
            assert generate(runner, prompts(3), 3) == before
        runner.close()
        assert driver.used == driver.reserved == driver.pinned == runtime.workspaces == 0
    assert before == on_the_cpu(setup, prompts(3), 3)


@pytest.mark.parametrize("level", [1, 2])
@in_cuda_process
def test_kv_waits_in_pinned_memory_of_the_exact_size_and_200_cycles_leak_nothing(level, tmp_path):
    setup, (start,) = with_host_kv(gpu_setup(tmp_path, enforce_eager=True, sleep_level=level), 3), prompts(20)
    (expected,), footprint = on_the_cpu(setup, [start], 1), setup.footprint
    with cuda_runtime() as runtime, with_kernels():
        runner, driver, held = Runner(setup), runtime.driver, set()
        assert driver.pinned == footprint.weights + 3 * footprint.block_bytes
        for _ in range(200):
            assert next_after_a_sleep(runner, start) == expected
            held.add((driver.used, driver.pinned, driver.reserved))
        assert len(held) == 1
        runner.close()
        assert driver.used == driver.pinned == 0


@pytest.mark.parametrize(("pinnable", "slots"), [(15, 8), (3, 2), (1, 0)])
@in_cuda_process
def test_a_pool_that_cannot_be_pinned_shrinks_and_the_model_serves_and_says_so(pinnable, slots, tmp_path):
    setup, (start,) = with_host_kv(gpu_setup(tmp_path, enforce_eager=True), 16), prompts(20)
    (expected,), footprint = on_the_cpu(setup, [start], 1), setup.footprint
    with cuda_runtime() as runtime, with_kernels():
        runtime.driver.pinnable = footprint.weights + pinnable * footprint.block_bytes
        runner = Runner(setup)
        assert runner.footprint.host_kv == slots * footprint.block_bytes
        assert runtime.driver.pinned == footprint.weights + runner.footprint.host_kv
        assert runner.problem.reason == "HostMemory"
        assert "lower --kv-offloading-size" in runner.problem.message
        assert (next_after_a_sleep(runner, start) if slots else generate(runner, [start], 1)[0]) == expected


@in_cuda_process
def test_what_a_gpu_copies_from_is_first_touched_on_the_cpus_near_it(tmp_path):
    allowed, touched = os.sched_getaffinity(0), []
    setup = gpu_setup(tmp_path, enforce_eager=True, near_cpus=(max(allowed), 9999))

    def noting(name, function):
        return lambda *given: touched.append((name, os.sched_getaffinity(0))) or function(*given)

    enter_context(0)
    with mock.patch.object(torch.Tensor, "numpy", noting("pool", torch.Tensor.numpy)):
        KvPool(4096, 4096, setup.near_cpus).pin(lambda: None)
    with cuda_runtime(), with_kernels(), mock.patch("os.pwrite", noting("image", os.pwrite)):
        Runner(setup)
    assert {(name, *cpus) for name, cpus in touched} == {("pool", max(allowed)), ("image", max(allowed))}
    assert os.sched_getaffinity(0) == allowed


@in_cuda_process
def test_the_image_goes_to_disk_and_back_to_pinned_memory_as_each_sleep_asks(tmp_path):
    with (
        tempfile.TemporaryFile() as spare,
        cuda_runtime() as runtime,
        with_kernels(),
        mock.patch("hotseat_engine.memory.weight_store._STAGING", MiB),
    ):
        setup = gpu_setup(tmp_path, enforce_eager=True, image_fd=spare.fileno(), memory_fd=memory_file(""))
        runner, driver, weights = Runner(setup), runtime.driver, setup.footprint.weights
        before = generate(runner, prompts(3), 2)
        assert spare.seek(0, os.SEEK_END) == 0
        for level, fails, pinned in [
            (2, True, weights),
            (2, False, MiB),
            (1, True, MiB),
            (1, False, weights),
        ]:
            runner.resize(runner.footprint.overhead)
            if fails:
                driver.fail("cuMemHostRegister", libcuda.OUT_OF_MEMORY)
            assert (bool(runner.set_sleep_level(level)), driver.pinned) == (fails, pinned)
            assert (os.fstat(setup.memory_fd).st_size > 0) == (pinned == weights)
            assert generate(runner, prompts(3), 2) == before
        runner.set_sleep_level(2)
        runner.close()
        assert driver.pinned == 0
        successor = Runner(replace(setup, weight_files=[]))
        assert (generate(successor, prompts(3), 2), driver.pinned) == (before, MiB)


@in_cuda_process
def test_a_wake_maps_while_it_copies_and_one_that_fails_half_way_is_undone(tmp_path):
    with (
        cuda_runtime() as runtime,
        with_kernels(),
        mock.patch("hotseat_engine.worker.execution.device_model._RUN_CHUNKS", 1),
    ):
        runner, driver, busy = Runner(gpu_setup(tmp_path, enforce_eager=True)), runtime.driver, []
        before, footprint, map_chunk = generate(runner, prompts(3), 2), runner.footprint, CudaBacking.map
        runner.resize(footprint.overhead)
        driver.fail("cuMemCreate", libcuda.OUT_OF_MEMORY, after=2)
        with (
            mock.patch.object(CudaBacking, "map", lambda *at: (busy.append(driver.busy), map_chunk(*at))),
            pytest.raises(OutOfMemory),
        ):
            runner.resize(footprint.minimum)
        assert (busy, driver.used) == ([0, 1, 1], 0)
        assert generate(runner, prompts(3), 2) == before


@in_cuda_process
def test_kv_is_mapped_while_the_weights_cross_and_is_no_part_of_the_copy_rate(tmp_path):
    setup = tiny_setup(tmp_path, "cuda:0", shape=SHAPE, limits=LIMITS | {"max_num_seqs": 2048})
    with cuda_runtime() as runtime, with_kernels(), mock.patch.object(gpu, "rehearse"):
        runner, map_chunk = Runner(replace(setup, enforce_eager=True)), CudaBacking.map
        footprint, clock, busy = runner.footprint, [0.0], []

        def slow_map(backing, offset):
            clock[0] += 1
            busy.extend([runtime.driver.busy] * (offset >= footprint.weights))
            map_chunk(backing, offset)

        runner.resize(footprint.overhead)
        runner.model.copy_rate = CopyRate(footprint.weights)
        with (
            mock.patch.object(CudaBacking, "map", slow_map),
            mock.patch("time.perf_counter", lambda: clock[0]),
        ):
            runner.resize(footprint.maximum)
        assert set(busy) == {1}
        assert runner.copy_rate == footprint.weights / (clock[0] - len(busy))


@in_cuda_process
def test_a_restarted_worker_converts_nothing_and_has_the_room_that_was_measured(tmp_path):
    with cuda_runtime() as runtime, with_kernels():
        setup = gpu_setup(tmp_path, enforce_eager=True, memory_fd=memory_file("image"))
        first = Runner(setup)
        before, cap = generate(first, prompts(3), 2), runtime.limit
        first.close()
        caps = []
        with mock.patch(
            "hotseat_engine.worker.devices.gpu.enable_fast_paths", lambda *_: caps.append(runtime.limit)
        ):
            second = Runner(
                replace(setup, footprint=first.footprint, checksum=first.checksum, weight_files=[])
            )
        assert (caps, second.footprint, runtime.driver.pinned) == (
            [cap],
            first.footprint,
            setup.footprint.weights,
        )
        assert generate(second, prompts(3), 2) == before


@pytest.mark.parametrize("falls_back", [False, True])
@in_cuda_process
def test_a_measured_footprint_is_rehearsed_again_only_on_another_path(falls_back, tmp_path):
    setup = gpu_setup(tmp_path, enforce_eager=True)
    with cuda_runtime() as runtime:
        with with_kernels():
            first = Runner(setup)
        before, cap = generate(first, prompts(3), 2), runtime.limit
        first.close()
        with (
            with_kernels(**{"gate": mock.Mock(side_effect=RuntimeError)} if falls_back else {}),
            mock.patch.object(gpu, "rehearse", wraps=gpu.rehearse) as rehearse,
        ):
            second = Runner(replace(setup, footprint=first.footprint, measured=True))
        assert (rehearse.called, second.footprint, runtime.limit) == (falls_back, first.footprint, cap)
        second.resize(second.footprint.overhead)
        assert generate(second, prompts(3), 2) == before


@pytest.mark.parametrize("short_of", ["arena", "activations"])
@in_cuda_process
def test_a_wake_that_does_not_fit_leaves_the_model_asleep_and_able_to_wake_later(short_of, tmp_path):
    with cuda_runtime() as runtime, with_kernels():
        runner = Runner(gpu_setup(tmp_path, enforce_eager=True))
        before, footprint = generate(runner, prompts(3), 2), runner.footprint
        runner.resize(footprint.overhead + footprint.chunk)
        if short_of == "arena":
            runtime.driver.fail("cuMemCreate", libcuda.OUT_OF_MEMORY, after=1)
        with (
            mock.patch.object(runner.model, "logits", side_effect=torch.OutOfMemoryError),
            pytest.raises(OutOfMemory),
        ):
            runner.resize(footprint.minimum)
        assert runtime.driver.used == footprint.chunk
        assert generate(runner, prompts(3), 2) == before


@in_cuda_process
def test_a_model_that_wakes_with_one_wrong_bit_is_not_trusted(tmp_path):
    with tempfile.TemporaryFile() as image, cuda_runtime(), with_kernels():
        runner = Runner(gpu_setup(tmp_path, enforce_eager=True, sleep_level=2, image_fd=image.fileno()))
        runner.resize(runner.footprint.overhead)
        byte = image.read(1)[0]
        image.seek(0)
        image.write(bytes([byte ^ 1]))
        image.flush()
        runner.resize(runner.footprint.dozing)
        with pytest.raises(Unservable, match="other numbers"):
            runner.resize(runner.footprint.minimum)


@pytest.mark.parametrize("fault", ["gate is off by", "no C compiler"])
@in_cuda_process
def test_a_kernel_that_is_wrong_or_does_not_compile_leaves_the_plain_path(fault, tmp_path):
    def gate(gate_up, activation):
        if fault == "no C compiler":
            raise RuntimeError(f"a listing\n{fault}")
        return REFERENCE.gate(gate_up, activation) * 1.01

    setup = gpu_setup(tmp_path)
    expected = on_the_cpu(setup, prompts(7, 2), 3)
    with cuda_runtime() as runtime, with_kernels(gate=gate):
        runner = Runner(setup)
        assert runner.problem.reason == "KernelsFailed"
        assert fault in runner.problem.message
        assert (generate(runner, prompts(7, 2), 3), runtime.replays) == (expected, 0)


@in_cuda_process
def test_kernels_that_fail_on_a_damaged_shared_cache_are_tried_on_a_private_one(tmp_path):
    from triton.runtime.cache import FileCacheManager

    def gate(gate_up, activation):
        cache = FileCacheManager("key")
        json.loads(Path(cache.get_file("gate.json") or cache.put("{}", "gate.json")).read_text())
        return REFERENCE.gate(gate_up, activation)

    shared, spare = tmp_path / "shared", tmp_path / "spare"
    for folder in (shared / "triton/key", spare / "0/key"):
        folder.mkdir(parents=True)
        (folder / "gate.json").touch()
    setup = gpu_setup(tmp_path, enforce_eager=True, kernel_cache=str(shared), spare_kernel_cache=str(spare))
    with cuda_runtime(), with_kernels(gate=gate), mock.patch.dict(os.environ):
        os.environ.pop("TRITON_CACHE_DIR", None)
        runner = Runner(setup)
        assert (runner.problem, runner.model.kernels.gate) == (None, gate)
    assert (spare / "0/key/gate.json").read_text() == "{}"


@pytest.mark.parametrize("fault", ["is off by", "lift_fresh"])
@in_cuda_process
def test_a_graph_that_is_wrong_or_cannot_be_captured_leaves_the_eager_path(fault, tmp_path):
    def host_bound(gate_up, activation):
        return REFERENCE.gate(gate_up, activation) * torch.tensor(1.0)

    setup = gpu_setup(tmp_path)
    expected = on_the_cpu(setup, prompts(2), 3)
    broken = mock.patch.object(Graph, "replay") if fault == "is off by" else with_kernels(gate=host_bound)
    with cuda_runtime(), broken:
        runner = Runner(setup)
        assert (runner.problem.reason, runner.model.graphs) == ("GraphsFailed", None)
        assert fault == "lift_fresh" or fault in runner.problem.message
        assert generate(runner, prompts(2), 3) == expected


@pytest.mark.parametrize("name", ["long prefill", "long decode", "crowded decode"])
@in_cuda_process
def test_attention_that_is_wrong_only_deep_in_its_loops_fails_the_check(name, tmp_path):
    def attention(paging):
        longest, tile, stages = max(paging.lengths.tolist()), 64, 3
        # The keys that one program goes through: all before a prefill, or those of one of a decode's splits.
        keys = {
            "long prefill": (longest - paging.longest_query) * (not paging.decodes),
            "long decode": longest // 16 * (paging.decodes == 1),
            "crowded decode": longest // 4 * (paging.decodes >= 32),
        }
        attend = REFERENCE.attention(paging)
        return lambda *arguments: attend(*arguments) * (1 + (keys[name] > tile * stages))

    setup = tiny_setup(tmp_path, "cuda:0", limits=LIMITS | {"max_model_len": 8192}, enforce_eager=True)
    with cuda_runtime(), with_kernels(attention=attention):
        assert f"{name} attention is off by" in Runner(setup).problem.message


@in_cuda_process
def test_a_load_sends_a_heartbeat_for_each_piece_trial_graph_and_layer_and_no_copy_spans_two_pieces(tmp_path):
    setup, beats = with_host_kv(gpu_setup(tmp_path), 400), Counter()
    expected = on_the_cpu(setup, prompts(20), 1)
    with (
        cuda_runtime() as runtime,
        mock.patch("hotseat_engine.memory.host._PIECE", 3 * 4096),
        mock.patch("hotseat_engine.worker.execution.device_model._RUN_CHUNKS", 1),
        mock.patch(
            "hotseat_engine.ipc.heartbeat.write_heartbeat",
            lambda _, heartbeat: beats.update([heartbeat.phase]),
        ),
    ):
        runner = Runner(setup, heartbeat=HeartbeatWriter(-1))
        footprint, loaded = setup.footprint, beats.copy()
        assert runtime.driver.pinned == footprint.weights + footprint.host_kv
        assert [next_after_a_sleep(runner, *prompts(20))] == expected
        runner.copy_blocks([BlockCopy("offload", 1, slot) for slot in range(400)])
        blocks = runner.model.decoder.cache[:40].normal_()
        saved = blocks.clone()
        runner.copy_blocks([BlockCopy("offload", block, block + 3) for block in range(40)])
        blocks.zero_()
        runner.copy_blocks([BlockCopy("restore", block + 3, block) for block in range(40)])
        assert torch.equal(blocks, saved)
    assert loaded[Phase.PINNING] > (footprint.weights + footprint.host_kv) // (3 * 4096)
    assert loaded[Phase.COPYING] > footprint.weights // footprint.chunk
    # Six trials and three shapes; each shape's capture and check; and three norms in three eager steps.
    assert [loaded[phase] - 1 for phase in (Phase.KERNELS, Phase.GRAPHS, Phase.REHEARSING)] == [9, 6, 9]


@in_cuda_process
def test_the_checks_leave_no_cache_under_the_graphs_buffers_and_a_restart_has_room_for_them(tmp_path):
    setup, start, cached = gpu_setup(tmp_path), PaddedStep.__init__, []
    with cuda_runtime() as runtime:
        runtime.cached, runtime.checks_peak = PEAK, 300 * MiB
        with mock.patch.object(
            PaddedStep, "__init__", lambda *given: cached.append(runtime.cached) or start(*given)
        ):
            runner = Runner(setup)
        assert (runner.problem, cached) == (None, [0])
        assert runtime.limit >= runtime.checks_peak


@in_cuda_process
def test_a_gpu_older_than_torchs_build_is_refused_for_good(tmp_path):
    with (
        cuda_runtime() as runtime,
        mock.patch("hotseat_engine.worker.devices.gpu.built_capabilities", lambda: [75, 90]),
    ):
        runtime.driver.capability = 70
        problem = refusal(gpu_setup(tmp_path))
        assert (problem.reason, problem.transient) == ("UnsupportedGPU", False)
        assert all(words in problem.message for words in ("is sm_70", "from sm_75 on"))


@in_cuda_process
def test_the_footprint_is_measured_among_neighbours_and_torch_is_held_to_it(tmp_path):
    setup = gpu_setup(tmp_path, enforce_eager=True)
    with cuda_runtime() as runtime, with_kernels():
        listed, growth = runtime.processes, iter(range(0, 2**40, 100 * MiB))
        runtime.processes = lambda: listed() | {70003: next(growth)}
        footprint = Runner(setup).footprint
        assert CONTEXT + RESIDENT < footprint.overhead < setup.footprint.overhead // 2
        assert PEAK < footprint.activations <= setup.footprint.activations
        assert runtime.limit == RESIDENT + footprint.activations
        measured = {"overhead": footprint.overhead, "activations": footprint.activations}
        assert replace(setup.footprint, resident=RESIDENT, **measured) == footprint


@pytest.mark.parametrize("listing", ["refused", "unknown", "a twin", "too little"])
@in_cuda_process
def test_overhead_stays_an_estimate_when_nvml_cannot_tell_it(listing, tmp_path):
    setup = gpu_setup(tmp_path, enforce_eager=True)
    with cuda_runtime() as runtime, with_kernels():
        runtime.processes = {
            "refused": mock.Mock(side_effect=pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)),
            "unknown": lambda: {1: None, 2: 0},
            "a twin": lambda: dict.fromkeys([1, 2], CONTEXT + runtime.driver.used),
            "too little": lambda: {1: 1 + runtime.driver.used},
        }[listing]
        assert Runner(setup).footprint.overhead == setup.footprint.overhead


def refusal(setup):
    with pytest.raises(Unservable) as caught:
        Runner(setup)
    return caught.value.problem


@in_cuda_process
def test_a_gpu_that_is_not_there_is_named_with_what_to_check(tmp_path):
    with mock.patch.object(torch.backends.cuda, "is_built", lambda: False):
        assert "built without CUDA" in refusal(gpu_setup(tmp_path)).message
    with cuda_runtime():
        problem = refusal(gpu_setup(tmp_path, "GPU-cccccccc-1111-2222-3333-444444444444"))
        assert problem.reason == "GPUNotFound"
        assert all(
            part in problem.message for part in ("GPU-cccccccc", UUIDS[0], "gpu.runtimeClassName", "gpu.cdi")
        )
        assert "CUDA_VISIBLE_DEVICES" in refusal(gpu_setup(tmp_path, "cuda:2")).message
        with mock.patch.object(torch.cuda, "init", side_effect=RuntimeError("Found no NVIDIA driver")):
            problem = refusal(gpu_setup(tmp_path, UUIDS[0]))
        assert "no NVIDIA driver" in problem.message
        assert "gpu.injection" in problem.message


@in_cuda_process
def test_a_gpu_that_is_taken_or_full_at_the_start_may_be_tried_again(tmp_path):
    setup = gpu_setup(tmp_path, enforce_eager=True)
    with cuda_runtime() as runtime, with_kernels():
        driver = runtime.driver
        driver.fail("cuDevicePrimaryCtxRetain", libcuda.DEVICE_UNAVAILABLE)
        problems = [refusal(setup)]
        driver.fail("cuMemCreate", libcuda.OUT_OF_MEMORY, after=1)
        problems.append(refusal(setup))
        with mock.patch(
            "hotseat_engine.worker.execution.warmup.sample_rows", side_effect=torch.OutOfMemoryError
        ):
            problems.append(refusal(setup))
        assert [problem.reason for problem in problems] == ["GPUUnavailable", "OutOfMemory", "OutOfMemory"]
        assert all(problem.transient for problem in problems)
        assert driver.used == driver.pinned == 0
