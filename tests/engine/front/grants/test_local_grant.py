from dataclasses import replace
from types import SimpleNamespace

from hotseat_engine.contract import State
from hotseat_engine.front.grants.booking_files import BookingFile, BookingFiles
from hotseat_engine.front.grants.local_grant import LocalGrant
from hotseat_engine.front.workers.state import WorkerPhase
from tests.engine.front.workers.test_state_machine import FOOTPRINT, LARGEST, Machine


async def test_a_load_that_is_aimed_at_dozing_gives_up_its_kv_as_soon_as_it_has_loaded(tmp_path):
    supervisor = SimpleNamespace(workers=Machine().workers)
    grant = LocalGrant(BookingFiles([BookingFile(tmp_path, "a", LARGEST)]), supervisor, lambda grant: None)
    grant.set_goal(State.DOZING)
    assert grant.grant == FOOTPRINT.minimum
    supervisor.workers = replace(supervisor.workers, phase=WorkerPhase.RESIZING)
    assert grant.settle() == FOOTPRINT.dozing
