import pytest
import torch
from hypothesis import settings

from tests.models import write_tiny_model
from tests.sabotage import Sabotage

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")


# These slow files go first. Files are dealt out to the cores in order, and one begun last would run alone.
LONG = (
    "test_gpu.py",
    "test_chaos.py",
    "test_up.py",
    "test_selftest.py",
    "test_moves.py",
    "test_cordons.py",
    "test_fallbacks.py",
)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in LONG)
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def saboteur(tmp_path_factory):
    return Sabotage(tmp_path_factory.mktemp("sabotage"))
