"""The vision tower's steps, which take turns with the decoder's."""

import logging
import time

from hotseat_engine.ipc.heartbeat import BEAT_SECONDS, HeartbeatWriter
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.tensors import ITEM_SIZE
from hotseat_engine.scheduler.encoder_cache import NO_TOWER, TileJob, TowerTerms
from hotseat_engine.scheduler.scheduler import Scheduler
from hotseat_engine.worker.devices.faults import is_out_of_memory
from hotseat_engine.worker.runner import Runner

log = logging.getLogger(__name__)
# Even without neighbours a step ends after this long, so that the replica's own streams go on.
_LONGEST_SECONDS = 0.25
# Each rank keeps this many bytes of features that no request needs.
_SPARE_BYTES = 64 * 2**20
# How often the tower may run out of memory before it finishes a tile. Then the worker gives up.
_TRIES = 20


def tower_terms(spec: ModelSpec, *, prefix_caching: bool) -> TowerTerms:
    if spec.tower is None:
        return NO_TOWER
    spare = _SPARE_BYTES // (spec.tower.width * ITEM_SIZE[spec.dtype]) if prefix_caching else 0
    return TowerTerms(max(spec.tower.blocks.count, 1), spec.whole_tiles, spare)


class TowerSteps:
    """Makes the features that the last schedule has lacked. It owns only a count of its failures.

    One large tile takes longer than a pause may wait, so a step is as many *layers* as there is time for.
    Each is a call of its own to all ranks, and is waited for, so the clock decides and no estimate.
    """

    def __init__(self, runner: Runner, scheduler: Scheduler, heartbeat: HeartbeatWriter) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._heartbeat = heartbeat
        self._failures = 0

    def step(self, limit: float | None) -> bool:
        """Runs at least one layer, and more within `limit` seconds. Returns False if it has no work."""
        features = self._scheduler.features
        if dropped := features.take_dropped():
            self._runner.drop_features(dropped)
        if not features.next_job():
            return False
        now = time.monotonic()
        deadline, last_layer = now + min(limit or _LONGEST_SECONDS, _LONGEST_SECONDS), 0.0
        while now + last_layer <= deadline and (job := features.next_job()) and self._run(job, now):
            before, now = now, time.monotonic()
            last_layer = now - before
        self._runner.park_tile()
        features.clear_jobs()
        return True

    def _run(self, job: TileJob, now: float) -> bool:
        """Returns False if the layer has run out of memory."""
        sequence, tile = job.sequence, job.tile
        sequence.began = sequence.began or now
        self._heartbeat.beat("stepping", [sequence.id], tile.stop - tile.start, tile.stop)
        try:
            self._runner.run_tower(job.layer)
        except Exception as error:
            self._failures += 1
            # Any other error may have poisoned the CUDA context, and other ranks are left in a collective.
            alone = self._runner.model.decoder.spec.shard.ranks == 1
            if not is_out_of_memory(error) or not alone or self._failures > _TRIES:
                raise
            log.warning("the vision tower ran out of memory, and starts its tile again")
            self._scheduler.features.rewind(job.layer)
            time.sleep(BEAT_SECONDS)
            return False
        if self._scheduler.record_layer(job):
            self._failures = 0
        return True
