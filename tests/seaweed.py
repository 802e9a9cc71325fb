"""A real S3 server for tests: SeaweedFS, with one bucket and one pair of keys."""

import contextlib
import json
import socket
import subprocess
import time
from dataclasses import dataclass

import obstore
from obstore.store import S3Store

from tests.conda import installed

BUCKET, KEY_ID, SECRET_KEY = "weights", "reader", "s3cret/key+1"
_PORTS = ("master.port", "volume.port", "filer.port", "s3.port")


@dataclass(frozen=True)
class S3:
    url: str

    @property
    def variables(self):
        return {
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_ENDPOINT_URL": self.url,
        }

    def put(self, key, content):
        """A large file goes in parts, as from any client, and so gets that kind of ETag."""
        keys = {"access_key_id": KEY_ID, "secret_access_key": SECRET_KEY}
        store = S3Store(BUCKET, endpoint=self.url, client_options={"allow_http": True}, **keys)
        obstore.put(store, key, content)

    def upload(self, folder, prefix):
        for file in filter(lambda path: path.is_file(), folder.rglob("*")):
            self.put(f"{prefix}/{file.relative_to(folder)}", file)
        return f"s3://{BUCKET}/{prefix}"


@contextlib.contextmanager
def s3_server(folder):
    """It listens on loopback only. The bucket can also be read without keys, as a public one can."""
    identities = [
        {
            "name": "test",
            "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET_KEY}],
            "actions": ["Admin"],
        },
        {"name": "anonymous", "actions": [f"Read:{BUCKET}", f"List:{BUCKET}"]},
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    with contextlib.ExitStack() as stack:
        names = [*_PORTS, *(f"{name}.grpc" for name in _PORTS)]
        ports = {
            name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for name in names
        }
    command = [
        installed("seaweedfs") / "weed",
        "server",
        "-s3",
        f"-dir={folder}",
        f"-s3.config={folder}/s3.json",
    ]
    command += ["-ip=127.0.0.1", "-master.telemetry=false", "-master.peers=none", "-s3.port.iceberg=0"]
    command += ["-master.volumeSizeLimitMB=64", "-volume.max=40", "-volume.minFreeSpace=0"]
    command += [f"-{name}.localSocket={folder}/{name}.sock" for name in ("filer", "s3")]
    command += [f"-{name}={port}" for name, port in ports.items()]
    server = S3(f"http://127.0.0.1:{ports['s3.port']}")
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as process,
    ):
        try:
            deadline = time.monotonic() + 90
            while not _answers(ports["s3.port"]):
                assert process.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()[
                    -2000:
                ]
                time.sleep(0.1)
            # An administrator's first object makes the bucket.
            server.put("ready", b"1")
            yield server
        finally:
            process.kill()


def _answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
