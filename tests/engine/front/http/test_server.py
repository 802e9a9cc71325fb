"""How a front's process ends."""

import asyncio

from hotseat_engine.front.http import server
from hotseat_engine.front.replica import Replica
from tests.engine.worker.inprocess import options_of
from tests.processes import free_port


async def test_the_last_line_of_a_front_that_fails_unexpectedly_names_the_cause(tmp_path, capsys, caplog):
    class Failing(Replica):
        async def run(self):
            await asyncio.sleep(0)
            raise ExceptionGroup("of its tasks", [TypeError("cannot encode it")])

    replica = Failing(options_of("m", f"--state-dir={tmp_path}", f"--port={free_port()}"))
    assert await server._run(replica) == 1
    assert capsys.readouterr().err.endswith("the front has failed: TypeError('cannot encode it')\n")
    assert "Traceback" in caplog.text
