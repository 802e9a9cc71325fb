"""Engines whose downloads are cut off, with the hub's real client."""

import threading
from contextlib import ExitStack

import pytest

from tests.models import write_tiny_model
from tests.processes import serving, wait_for
from tests.standins.hub import hub


@pytest.fixture
def downloads(tmp_path):
    """Starts an engine, and gives it and its partial file once that is half written."""
    cache, model = tmp_path / "cache", write_tiny_model(tmp_path / "model")
    with ExitStack() as stack:
        endpoint, _ = stack.enter_context(hub(model, gate=threading.Event()))
        environment = {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": str(cache), "HF_TOKEN": "hf_letmein"}

        def start(name):
            def partial():
                blobs = cache / f"models--{name.replace('/', '--')}" / "blobs"
                return set(blobs.glob("*.incomplete"))

            before, arguments = partial(), ["serve", name, "--device=cpu:8Mi"]
            engine = stack.enter_context(serving(tmp_path, "hotseat-engine", *arguments, **environment))
            # The small files come first, and each is partial for a moment too.
            wait_for(
                lambda: list(cache.glob(f"*{name.rpartition('/')[2]}/snapshots/*/tokenizer_config.json"))
            )
            (file,) = wait_for(lambda: partial() - before)
            return engine.process, file

        yield start


def test_an_engine_that_is_told_to_end_leaves_no_partial_file(downloads):
    engine, file = downloads("org/open")
    engine.terminate()
    engine.wait(60)
    assert not list(file.parent.glob("*.incomplete"))


def test_the_next_download_removes_a_killed_ones_file_and_spares_one_that_goes_on(downloads):
    killed, abandoned = downloads("org/open")
    _, growing = downloads("org/gated")
    assert abandoned.exists(), "its download still went on"
    killed.kill()
    killed.wait()
    downloads("org/open")
    assert (abandoned.exists(), growing.exists()) == (False, True)
