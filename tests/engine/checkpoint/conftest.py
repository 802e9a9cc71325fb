import pytest
from huggingface_hub import constants

from hotseat_engine.checkpoint.sources import cache


@pytest.fixture
def model_cache(tmp_path, monkeypatch):
    """An empty cache, in which this process holds nothing."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_kept", [])
    monkeypatch.delenv(cache.SIZE_VARIABLE, raising=False)
    return tmp_path / "cache"
