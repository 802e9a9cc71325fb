"""Downloads the tests' models through the hub's cache, and copies them to a folder that Pods can read."""

import shutil
import sys
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
FILES = [
    "config.json",
    "generation_config.json",
    "model*.safetensors*",
    "special_tokens_map.json",
    "tokenizer*.json",
]


def fetch(model: str, volume: Path) -> None:
    snapshot = Path(snapshot_download(model, allow_patterns=FILES))
    folder = volume / Path(model).name
    folder.mkdir()
    for pattern in FILES:
        for file in snapshot.glob(pattern):
            shutil.copyfile(file, folder / file.name)


if __name__ == "__main__":
    disable_progress_bars()
    for model in MODELS:
        fetch(model, Path(sys.argv[1]))
