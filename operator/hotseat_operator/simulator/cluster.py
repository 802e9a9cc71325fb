"""Where the simulated replicas are: the hosts and their GPUs, as the real placement sees and fills them."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from hotseat_engine.contract import Problem
from hotseat_operator.policy.placement.choice import Bounds, Placement, place
from hotseat_operator.policy.placement.gpu_load import GpuLoad, Resident
from hotseat_operator.policy.placement.host_pool import Ceiling, Holder, Shortage, could_cover, first_to_yield
from hotseat_operator.policy.usage import Usage
from hotseat_operator.simulator.costs import Costs
from hotseat_operator.simulator.models import Model
from hotseat_operator.simulator.trace import Unusable
from hotseat_shared.sizes import format_size


class Unplaced(Unusable):
    """A replica fits on none of the GPUs."""


@dataclass(frozen=True)
class Replica:
    name: str
    model: Model
    placement: Placement
    bounds: Bounds


class Cluster:
    """Owns the names of the GPUs and their hosts, and the replicas that are placed on them."""

    def __init__(self, costs: Costs, gpus: int) -> None:
        width = len(str(gpus - 1))
        # Each GPU's host.
        self.hosts = {
            f"gpu-{index:0{width}}": f"host-{index // costs.gpus_per_host}" for index in range(gpus)
        }
        self.replicas: dict[str, Replica] = {}
        self._costs = costs
        self._numbers = itertools.count()

    def place(self, model: Model) -> None:
        """Places a replica where the operator would, knowing only what the manifests say."""
        while isinstance(placement := place(model.deployment, model.size, self.loads()), Problem):
            if not isinstance(placement, Shortage) or not self._take_back_pool(placement):
                raise Unplaced(f"{placement.message} {self._flags_for(placement)}.")
        self.add(model, placement)

    def add(self, model: Model, placement: Placement, name: str | None = None) -> Replica:
        name = name or str(next(self._numbers))
        bounds = Bounds.of(model.deployment.spec, placement, "cuda", displaces=False)
        self.replicas[name] = Replica(name, model, placement, bounds)
        return self.replicas[name]

    def host_memory(self) -> Counter[str]:
        """What the replicas take on each host."""
        taken = Counter[str]()
        for replica in self.replicas.values():
            taken[self.hosts[replica.placement.gpu]] += replica.bounds.host_memory
        return taken

    def loads(self, usage: Callable[[Replica], Usage] = lambda replica: Usage()) -> list[GpuLoad]:
        residents: dict[str, list[Resident]] = {gpu: [] for gpu in self.hosts}
        needs: dict[str, set[int]] = {host: set() for host in self.hosts.values()}
        for replica in self.replicas.values():
            bounds, gpus = replica.bounds, replica.placement.gpus
            needs[self.hosts[gpus[0]]].add(bounds.host_needs)
            resident = Resident(
                model=replica.model.deployment.key,
                floor=bounds.floor,
                always_awake=bounds.always_awake,
                name=replica.name,
                overhead=bounds.overhead,
                usage=usage(replica),
                multi_gpu=len(gpus) > 1,
                usual=bounds.usual,
            )
            for gpu in gpus:
                residents[gpu].append(resident)
        total, taken = self._costs.host_memory, self.host_memory()
        return [
            GpuLoad(
                name=gpu,
                kind="cuda",
                capacity=self._costs.gpu_memory,
                labels={},
                residents=tuple(residents[gpu]),
                node=host,
                free_host_memory=None if total is None else total - taken[host],
                host_needs=tuple(needs[host]),
            )
            for gpu, host in self.hosts.items()
        ]

    def _take_back_pool(self, shortage: Shortage) -> bool:
        """Takes a replica's default pool for KV, as the operator would. False if that could not help."""
        for budget, missing in shortage.missing.items():
            holders = [
                Holder(name, replica.bounds.reclaimable, replica.bounds.host_needs, ready=True, own=False)
                for name, replica in self.replicas.items()
                if replica.bounds.reclaimable and self.hosts[replica.placement.gpu] == budget.name
            ]
            if missing and could_cover(holders, missing):
                replica = self.replicas[first_to_yield(holders, missing).name]
                bare = replica.placement.under(Ceiling(0, "--host-memory"), replica.model.deployment.spec)
                self.add(replica.model, bare, replica.name)
                return True
        return False

    def _flags_for(self, problem: Problem) -> str:
        if problem.reason == "NoHostMemory":
            size = format_size(self._costs.host_memory or 0)
            return f"Here, --host-memory is {size}, and --gpus-per-host is {self._costs.gpus_per_host}"
        if problem.reason == "DoesNotFit":
            return "Here, see --gpu-memory, --weights, --activations, --kv-per-token and --max-model-len"
        return "Here, see --gpus and --gpus-per-host"
