"""The process that writes a weight image."""

import os
from unittest import mock

from hotseat_engine.ipc.heartbeat import HeartbeatWriter
from hotseat_engine.worker import image_writer
from tests.engine.tiny import tiny_setup


def test_the_writer_has_no_more_threads_than_the_cpus_near_its_gpu(tmp_path, monkeypatch):
    setup, threads, allowed = tiny_setup(tmp_path, near_cpus=(0,)), [8], [set(range(8))]
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: allowed[-1])
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: allowed.append(cpus))
    monkeypatch.setattr("torch.get_num_threads", lambda: threads[-1])
    monkeypatch.setattr("torch.set_num_threads", threads.append)
    # The test's own process must not become the OOM killer's first choice.
    monkeypatch.setattr(image_writer, "Path", mock.Mock())
    image_writer.write_image(setup, HeartbeatWriter(), lambda _: None)
    assert threads[-1] == 1
