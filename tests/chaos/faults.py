"""The harm that a chaos run does to the processes of `hotseat up`."""

import contextlib
import json
import threading
import time
from collections import Counter

import psutil

from tests.processes import gone, wait_for, workers_of
from tests.standins.graphs import LATE

# These are in every plan. The second does no harm: it counts steps, and its id keeps the count between plans.
_LASTING = (LATE, {"fed": True, "id": "fed"})

# `hotseat up` waits ever longer to start an engine that keeps ending, until one has lived for a minute.
_QUICK_RESTARTS, _PROVEN_SECONDS = 3, 63


class Chaos:
    """Each method in `FAULTS` does its harm to a model, and returns the process that it has harmed."""

    FAULTS = ("kill_worker", "stop_worker", "kill_front", "kill_mid_swap", "kill_mid_load", "stop_front")

    def __init__(self, up, sabotage):
        self.up = up
        self.sabotage = sabotage
        self._planning = threading.Lock()
        self._restarts = Counter()
        sabotage.plan(*_LASTING)

    def steps_ahead(self):
        """How many steps have been fed tokens that had not reached the host."""
        return self.sabotage.struck[1]

    def status(self):
        return json.loads(self.up.http("/status")[1])

    def replica(self, model):
        return next(each for each in self.status()["models"] if each["name"] == model)["replicas"][0]

    def sharing(self):
        """The models that are not alone on their device."""
        homes = {
            model["name"]: replica["gpus"]
            for model in self.status()["models"]
            for replica in model["replicas"]
        }
        return [model for model, home in homes.items() if list(homes.values()).count(home) > 1]

    def front(self, model):
        return wait_for(lambda: self.up.descendants(f"--served-model-name={model}"))[0]

    def worker(self, model, other_than=None):
        def workers():
            with contextlib.suppress(psutil.NoSuchProcess):
                return [each for each in workers_of(self.front(model).pid) if each != other_than]

        return wait_for(workers)[0]

    def would_restart_soon(self, model):
        """Whether its front would be started again within seconds, and not after a long back-off."""
        return self._restarts[model] < _QUICK_RESTARTS or _is_proven(self.front(model))

    def wait_until_serving(self, model):
        """The status may still be that of an engine that has ended, so a worker is waited for first."""
        self.worker(model)
        wait_for(lambda: (replica := self.replica(model))["state"] == "Awake" and replica["requests"])

    def kill_worker(self, model):
        (worker := self.worker(model)).kill()
        return worker

    def stop_worker(self, model):
        (worker := self.worker(model)).suspend()
        return worker

    def kill_front(self, model):
        (front := self._front_to_end(model)).kill()
        return front

    def stop_front(self, model):
        (front := self._front_to_end(model)).suspend()
        return front

    def kill_mid_swap(self, model):
        """The worker is held still until it owes the confirmation of a shrink, and is killed then."""
        name, worker = self.replica(model)["pod"], self.stop_worker(model)

        def owes():
            status = self.status()
            booked = {each["replica"]: each["bytes"] for gpu in status["gpus"] for each in gpu["bookings"]}
            granted = {
                each["pod"]: each["grantBytes"] for model in status["models"] for each in model["replicas"]
            }
            return booked[name] > granted[name] or gone([worker])

        wait_for(owes)
        worker.kill()
        return worker

    def kill_mid_load(self, model):
        """A load is over too soon to be hit by chance, so this one is drawn out."""
        with self._planning:
            self.sabotage.plan(*_LASTING, {"when": "start", "sleep": 1})
            successor = self.worker(model, other_than=self.kill_worker(model))
            self.sabotage.plan(*_LASTING)
        successor.kill()
        return successor

    def _front_to_end(self, model):
        front = self.front(model)
        self._restarts[model] = 1 if _is_proven(front) else self._restarts[model] + 1
        return front


def _is_proven(front):
    return time.time() - front.create_time() > _PROVEN_SECONDS
