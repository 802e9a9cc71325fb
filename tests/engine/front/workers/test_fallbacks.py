"""Real workers on the stand-in GPU, whose context is poisoned or whose load hangs, in each phase."""

import pytest
from msgspec.structs import replace

from hotseat_engine.config.speculation import speculation_from
from hotseat_engine.contract import Problem, State
from hotseat_engine.front.workers.fallbacks import combined, fallback_after
from hotseat_engine.ipc.heartbeat import Heartbeat, Phase
from hotseat_engine.models.sharding import sharded
from hotseat_engine.selftest.random_model import llama_shaped, setup_for, write_weights
from hotseat_engine.worker.runner import Runner
from tests.engine.front.supervised import spawner_with, supervised
from tests.engine.tiny import TINY, generate, tiny_setup
from tests.standins import cuda_worker
from tests.standins.cuda_runtime import UUIDS
from tests.standins.libcuda import ILLEGAL_ADDRESS, LAUNCH_FAILED

SPEC = llama_shaped("float16", **TINY | {"layers": 1, "heads": 2})
LIMITS = {"max_model_len": 16, "max_num_seqs": 1, "max_batch_tokens": 8}
PROMPT = [5, 12, 33]
POISON, HANG = {"poison": ILLEGAL_ADDRESS}, {"sleep": 3600}
TRITON = {"given": "triton"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_weights(SPEC, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def expected(files):
    return generate(Runner(setup_for(SPEC, files, "cpu", **LIMITS)), [PROMPT], 3)[0]


@pytest.fixture
def setup(files):
    return setup_for(SPEC, files, UUIDS[0], **LIMITS)


@pytest.fixture
def two_ranks(files):
    return [setup_for(sharded(SPEC, 2).for_rank(rank), files, UUIDS[rank], **LIMITS) for rank in range(2)]


@pytest.fixture(scope="module")
def spawner(tmp_path_factory, saboteur):
    environment = cuda_worker.environment(tmp_path_factory.mktemp("cuda"), saboteur)
    with spawner_with(environment, ranks=2) as spawner:
        yield spawner


def once_struck(saboteur, ranks=1):
    return lambda deaths: saboteur.struck[0] >= ranks * (deaths + 1)


@pytest.mark.parametrize(
    ("fault", "crash", "where", "reason"),
    [
        ({"when": "trial"} | POISON, "ProgramFault", Phase.KERNELS, "KernelsFailed"),
        ({"when": "trial"} | HANG, "WorkerStuck", Phase.KERNELS, "KernelsFailed"),
        ({"when": "eager pass", "poison": LAUNCH_FAILED}, "GPUFault", Phase.KERNELS, "KernelsFailed"),
        ({"when": "capture"} | POISON, "ProgramFault", Phase.GRAPHS, "GraphsFailed"),
        ({"when": "capture", "signal": "SIGBUS"}, "WorkerDied", Phase.GRAPHS, "GraphsFailed"),
        ({"when": "replay"} | HANG, "WorkerStuck", Phase.GRAPHS, "GraphsFailed"),
        ({"when": "rehearsal"} | TRITON | POISON, "ProgramFault", Phase.REHEARSING, "KernelsFailed"),
        ({"when": "rehearsal"} | TRITON | HANG, "WorkerStuck", Phase.REHEARSING, "KernelsFailed"),
        ({"when": "first steps"} | TRITON | POISON, "ProgramFault", Phase.FIRST_STEPS, "KernelsFailed"),
        ({"when": "first steps"} | TRITON | HANG, "WorkerStuck", Phase.FIRST_STEPS, "KernelsFailed"),
    ],
    ids=lambda value: value["when"] if isinstance(value, dict) else None,
)
async def test_a_fast_path_that_always_kills_or_hangs_its_worker_costs_one_restart(
    fault, crash, where, reason, setup, spawner, saboteur, expected
):
    saboteur.plan(fault)
    hanging = once_struck(saboteur) if "sleep" in fault else lambda _: False
    async with supervised([setup], spawner, hanging) as replica:
        assert await replica.generate(PROMPT, 3) == expected
        (report,), problem = replica.crashes, replica.workers.problem
        assert report.startswith(f"{crash}: rank 0, while loading ({where})")
        assert (problem.reason, where in problem.message) == (reason, True)


async def test_a_kernel_that_faults_in_service_is_given_up_and_so_is_its_footprint(
    setup, spawner, saboteur, expected
):
    saboteur.plan({"position": 4} | TRITON | POISON)
    async with supervised([setup], spawner) as replica:
        await replica.until(lambda: replica.workers.loaded)
        assert replica.workers.footprint.minimum < setup.footprint.minimum
        replica.holdings.clear()
        assert await replica.generate(PROMPT, 3) == expected
        assert max(replica.holdings) == setup.footprint.minimum
        (report,) = replica.crashes
        assert report.startswith("ProgramFault: rank 0, in a step")
        assert replica.workers.problem.reason == "KernelsFailed"


@pytest.mark.parametrize(
    ("when", "where"),
    [
        ("start", Phase.STARTING),
        ("pin", Phase.PINNING),
        ("read", Phase.READING),
        ("copy", Phase.COPYING),
        ("meter", Phase.MEASURING),
    ],
)
async def test_a_load_that_hangs_twice_with_nothing_to_go_without_fails_by_name_and_holds_nothing(
    when, where, setup, spawner, saboteur
):
    saboteur.plan({"when": when} | HANG)
    async with supervised(
        [replace(setup, reference_kernels=True)], spawner, once_struck(saboteur)
    ) as replica:
        await replica.until(lambda: replica.workers.failure)
        assert (replica.workers.state, replica.workers.held, replica.workers.wants_load) == (
            State.FAILED,
            0,
            False,
        )
        assert (replica.workers.problem.reason, len(replica.crashes)) == ("WorkerStuck", 2)
        assert all(words in replica.workers.problem.message for words in (where, "--load-timeout"))


async def test_ranks_whose_first_collective_hangs_connect_without_peer_to_peer(
    two_ranks, spawner, saboteur, expected
):
    saboteur.plan({"when": "connect", "rank": "all", "given": "p2p"} | HANG, {"when": "pin", "given": "p2p"})
    setups = [replace(setup, reference_kernels=True) for setup in two_ranks]
    async with supervised(setups, spawner, once_struck(saboteur, ranks=2)) as replica:
        assert await replica.generate(PROMPT, 3) == expected
        (report,), problem = replica.crashes, replica.workers.problem
        assert report.startswith("WorkerStuck: all ranks, while loading (connecting the ranks)")
        assert (problem.reason, "NCCL_P2P_DISABLE=1" in problem.message) == ("PeerToPeerOff", True)
    assert saboteur.struck == [2, 0], "no weights are pinned before the ranks have connected"


@pytest.mark.long
async def test_ranks_replay_mixed_graphs_and_run_ahead_and_a_fault_of_the_second_ends_both(
    two_ranks, spawner, saboteur, expected
):
    late, fed = {"when": "tokens", "late": True}, {"fed": True, "rank": 1}
    saboteur.plan()
    async with supervised(two_ranks, spawner) as replica:
        # The first request comes among the messages of a load, past which no step runs ahead.
        assert await replica.generate(PROMPT, 3) == expected
        saboteur.plan(late, fed)
        assert await replica.generate(PROMPT, 3) == expected
        assert (replica.workers.problem, replica.crashes, saboteur.struck[1]) == (None, [], 2)
        saboteur.plan(late, fed | POISON | {"times": 1})
        assert await replica.generate(PROMPT, 3) == expected
        await replica.until(lambda: replica.crashes)
        assert replica.crashes[0].startswith("ProgramFault: rank 1")


async def test_one_ranks_error_among_collectives_ends_all_ranks_and_they_fall_back(
    two_ranks, spawner, saboteur, expected
):
    saboteur.plan({"when": "eager pass", "rank": 1, "error": "CUDA error: invalid argument"})
    async with supervised(two_ranks, spawner) as replica:
        assert await replica.generate(PROMPT, 3) == expected
        (report,) = replica.crashes
        assert report.startswith(f"WorkerFailed: rank 1, while loading ({Phase.KERNELS})")
        assert replica.workers.problem.reason == "KernelsFailed"


async def test_a_cpus_compiled_kernels_are_given_up_too(tmp_path, spawner, saboteur):
    saboteur.plan({"when": "first steps", "given": "llvm", "signal": "SIGILL"})
    async with supervised([tiny_setup(tmp_path, dtype="bfloat16")], spawner) as replica:
        assert len(await replica.generate(PROMPT, 3)) == 3
        assert (len(replica.crashes), replica.workers.problem.reason) == (1, "KernelsFailed")


@pytest.mark.parametrize(
    ("reason", "heartbeat", "changes"),
    [
        *(
            (each, Heartbeat(phase=Phase.KERNELS), {})
            for each in ("WorkerKilled", "WorkerStopped", "OutOfMemory")
        ),
        ("GPUFault", Heartbeat(1, "stepping", phase=None), {}),
        ("WorkerStuck", Heartbeat(phase=Phase.READING), {}),
        ("ProgramFault", Heartbeat(phase=Phase.REHEARSING), {"reference_kernels": True}),
        ("WorkerDied", Heartbeat(phase=Phase.FIRST_STEPS), {"device": "cpu"}),
        ("WorkerStuck", Heartbeat(phase=Phase.CONNECTING), {"peer_to_peer": False}),
    ],
)
def test_nothing_is_given_up_for_a_death_that_it_did_not_cause(reason, heartbeat, changes, setup):
    assert fallback_after(Problem(reason, ""), heartbeat, [replace(setup, **changes)]) is None


def test_speculation_goes_before_the_kernels_and_the_condition_tells_of_both(setup):
    fault, heartbeat = Problem("ProgramFault", "an illegal address"), Heartbeat(1, "stepping", phase=None)
    ngram = speculation_from({"method": "ngram", "num_speculative_tokens": 2})
    first = fallback_after(fault, heartbeat, [replace(setup, speculation=ngram)])
    second = fallback_after(fault, heartbeat, first.setups)
    assert (first.setups, second.setups) == ([setup], [replace(setup, reference_kernels=True)])
    problem = combined([second.problem, first.problem])
    assert (problem.reason, "without speculation" in problem.message) == ("KernelsFailed", True)
