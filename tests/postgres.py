"""A real PostgreSQL server, by default on loopback."""

import contextlib
import itertools
import os
import signal
import subprocess
from pathlib import Path

import psutil
import psycopg

from tests.conda import installed
from tests.processes import free_port, gone, wait_for

# PostgreSQL refuses to run as root. In a user namespace, root goes by another number.
_NOT_AS_ROOT = ["unshare", "--user", "--map-user=65534", "--map-group=65534"] if os.geteuid() == 0 else []


class Postgres:
    def __init__(self, folder, host):
        self._host = host
        self.port, self._folder, self._numbers = free_port(), folder, itertools.count()
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        self._bin = debian[-1].parent if debian else installed("postgresql")
        command = [self._bin / "initdb", "--no-sync", "--auth=trust", "--username=hotseat", "--encoding=UTF8"]
        subprocess.run(
            [*_NOT_AS_ROOT, *command, "--no-locale", folder / "data"], check=True, capture_output=True
        )
        (folder / "data" / "pg_hba.conf").write_text("host all all all trust\n")

    def url(self, database="postgres"):
        return f"postgresql://hotseat@{self._host}:{self.port}/{database}"

    def new_database(self):
        """The URL of an empty one."""
        name = f"store{next(self._numbers)}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def start(self):
        # Tests kill its processes, never its machine, so it need not wait for the disk.
        flags = ["-D", self._folder / "data", "-h", self._host, "-p", str(self.port), "-k", "", "-F"]
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen([*_NOT_AS_ROOT, self._bin / "postgres", *flags], stderr=log)
        wait_for(self._answers)

    def kill(self):
        """Sends SIGKILL to all its processes."""
        server = psutil.Process(self._process.pid)
        server.suspend()
        processes = [server, *server.children()]
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
        wait_for(lambda: gone(processes))

    def stop(self):
        """Unlike a kill, this removes its shared memory."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def _answers(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()
        with contextlib.suppress(psycopg.OperationalError), psycopg.connect(self.url()):
            return True


@contextlib.contextmanager
def running_postgres(folder, host="127.0.0.1"):
    server = Postgres(folder, host)
    server.start()
    try:
        yield server
    finally:
        server.stop()
