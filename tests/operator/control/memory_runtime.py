"""The real controllers and fleet, over a runtime and GPUs that are only dictionaries."""

import asyncio
import contextlib
import copy
import itertools
from dataclasses import replace

from hotseat_engine.contract import PROTOCOL, Demand, ModelSize, Report, Sizing, State
from hotseat_operator.api.conditions import find
from hotseat_operator.api.engine_flags import adapter_claims
from hotseat_operator.api.gpu_health import HealthSettings
from hotseat_operator.api.shared_gpu import SharedGPU, Spec
from hotseat_operator.arbiter.fleet import Fleet
from hotseat_operator.arbiter.platform import ReplicaRecord
from hotseat_operator.control.admission import Admission
from hotseat_operator.control.controllers import Controllers
from hotseat_operator.control.gpu_pool import GpuPool
from hotseat_operator.control.runtime import AgentContact, Availability, Preparation, SizingResult
from hotseat_operator.control.triggers import Triggers
from hotseat_operator.local.platform import MemoryPlatform
from hotseat_operator.policy.lifecycle.caps import Caps
from hotseat_operator.policy.lifecycle.inputs import engine_inputs
from hotseat_operator.policy.placement.choice import Bounds
from hotseat_operator.policy.terms import Terms
from tests.operator.resources import model
from tests.operator.sizes import footprint

# A replica needs 71 to be awake, so no two can be on one GPU.
CAPACITY, FOOTPRINT = 100, footprint(50)
SIZED = Sizing(PROTOCOL, size=ModelSize("llama", "bfloat16", "c0ffee", FOOTPRINT, FOOTPRINT))


class MemoryGpus:
    """Each GPU is on a node of its own, with the same name."""

    def __init__(self, names):
        self.gpus, self.availabilities, self.contact = {}, {}, AgentContact()
        for name in names:
            status = {"node": name, "uuid": name, "capacityBytes": CAPACITY}
            self.gpus[name] = SharedGPU(
                api_version="hotseat.dev/v1alpha1", kind="SharedGPU", metadata={"name": name}, status=status
            )

    def availability(self, gpu):
        return self.availabilities.get(gpu.metadata.name, Availability())

    def host_memory(self, node):
        return None

    def agent_contact(self, gpu):
        return self.contact

    def why_none_in_service(self):
        return None

    async def publish(self, gpu, findings):
        self.set_status(
            gpu.metadata.name, conditions=[findings.assessment.healthy, findings.assessment.cordoned]
        )

    def set_status(self, name, **fields):
        gpu = self.gpus[name]
        self.gpus[name] = gpu.model_copy(update={"status": gpu.status.model_copy(update=fields)})


class MemoryRuntime:
    """A sizing ends at once, and a replica that is stopped stays, as leaving, until a test ends it."""

    def __init__(self, triggers, admission):
        self.release, self.preparation, self.sizing, self.upgrades_allowed = (
            "first",
            Preparation(),
            SIZED,
            True,
        )
        self.records, self.defects, self.ceilings = {}, {}, []
        # The host memory that other workloads leave to the replicas on a node, or None if it cannot be seen.
        self.room = float("inf")
        # What it was asked to do.
        self.sizings, self.stopped, self.killed, self.announced = [], {}, [], []
        self._triggers, self._admission, self._numbers = triggers, admission, itertools.count()

    def settings_of(self, replica):
        return {"image": f"engine:{replica.release}"}

    def with_settings(self, release, settings):
        assert settings == {"image": f"engine:{release}"}
        earlier = copy.copy(self)
        earlier.release = release
        return earlier

    def replicas(self, model):
        return [each for each in self.records.values() if each.model == model.key and not each.leaving]

    async def prepare(self, model):
        return self.preparation

    async def size(self, model, request):
        if not request.is_due:
            return None
        self.sizings.append(request)
        return SizingResult(f"job-{len(self.sizings)}", self.sizing)

    async def pool_ceilings(self, model, placement, predecessors):
        return self.ceilings

    async def lacking_on(self, node, model, requested):
        running = (each for each in self.records.values() if not (each.leaving or each.trouble))
        used = sum(each.bounds.host_memory for each in running if node in each.gpus)
        return None if self.room is None else int(max(used + requested - self.room, 0))

    async def start(self, model, size, placement, *, displaces):
        name = f"{model.metadata.name}-{next(self._numbers)}"
        record = ReplicaRecord(
            name, name, placement.gpus, Terms.of(model.spec), None, model.key, display_name=name
        )
        made_from = {"inputs": engine_inputs(model), "release": self.release, "devices": placement.gpus}
        made_from["claims"] = frozenset(adapter_claims(model.spec))
        bounds = Bounds.of(model.spec, placement, "cuda", displaces=displaces)
        self.put(replace(record, bounds=bounds, url=f"http://{name}", up=True, **made_from))

    async def enlarge(self, model, replica, bounds):
        self.put(replace(replica, bounds=bounds))

    async def stop(self, model, replica, why):
        self.stopped[replica.name] = why
        self.put(replace(replica, leaving=True))

    async def kill(self, name, why):
        self.killed.append(name)

    def defect(self, replica, report):
        return self.defects.get(replica.name)

    def may_upgrade(self, model, replica):
        return self.upgrades_allowed

    async def guard(self, model, replicas):
        return None

    async def publish(self, model, status, *, exposed):
        self._admission.put(model.model_copy(update={"status": status}), "")

    async def announce(self, model, reason, message, *, routine):
        self.announced.append(reason)

    def put(self, record):
        self.records[record.name] = record
        self._triggers.put_replica(record)

    def end(self, name):
        self._triggers.remove_replica(self.records.pop(name))


class Rig:
    """The controllers' work queues do not run, so a test reconciles when it chooses."""

    def __init__(self, fleet, gpus):
        self.fleet, self.gpus, self.admission = fleet, MemoryGpus(gpus), Admission(Caps())
        self.pool = pool = GpuPool(self.gpus, fleet)
        self.triggers = Triggers(fleet, pool, self.admission, batch_writes=False)
        self.runtime = MemoryRuntime(self.triggers, self.admission)
        self.controllers = Controllers(
            self.runtime, fleet, pool, self.admission, self.triggers, HealthSettings()
        )

    @classmethod
    @contextlib.asynccontextmanager
    async def running(cls, *gpus):
        async with Fleet.running(MemoryPlatform()) as fleet:
            rig = cls(fleet, gpus)
            await rig.reconcile()
            yield rig

    async def reconcile(self):
        for name in self.gpus.gpus:
            self.triggers.gpu_changed(name)
            # The arbiter has its round.
            await asyncio.sleep(0.001)
            await self.controllers.gpus.reconcile(name)
            self.triggers.gpu_changed(name)
        for key in list(self.admission.models):
            await self.controllers.models.reconcile(key)

    async def apply(self, name="m", **spec):
        new = model(name, **spec)
        if before := self.admission.models.get(new.key):
            new = new.model_copy(update={"status": before.status})
        self.triggers.put_model(new, "")
        await self.reconcile()

    async def report(self, replica, *, loaded=True, demand=None, adapters=()):
        """The replica's link delivers a report."""
        state = State.ASLEEP if loaded else State.PENDING
        report = Report(
            PROTOCOL, "i", state, {}, demand or Demand(), FOOTPRINT, loaded=loaded, adapters=adapters
        )
        self.fleet._hear(self.runtime.records[replica], report)
        await self.reconcile()

    async def cordon(self, gpu, *, unschedulable=True):
        self.gpus.gpus[gpu] = self.gpus.gpus[gpu].model_copy(
            update={"spec": Spec(unschedulable=unschedulable)}
        )
        await self.reconcile()

    def status(self, name="m"):
        return self.admission.models[f"default/{name}"].status

    def places(self, name="m"):
        return {replica.pod: replica.gpus[0] for replica in self.status(name).replicas}

    def reason(self, condition, name="m"):
        return find(self.status(name).conditions, condition).reason

    def gpu_reason(self, gpu, condition):
        return find(self.gpus.gpus[gpu].status.conditions, condition).reason
