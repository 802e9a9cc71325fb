import json
import os
import subprocess
import sys

import pytest

from tests.models import write_tiny_model
from tests.standins.hub import hub

# The hub's client reads its settings once, so this needs a process of its own.
DOWNLOAD = """
from hotseat_engine.checkpoint.sources.hub import Hub
source, seen = Hub("org/open", "main"), []
shards = sorted(file for file in source.files if file.endswith(".safetensors"))
for shard in shards:
    source.tensors(shard)
source.fetch(shards, lambda done, total: seen.append([done, total]))
print(seen)
"""


def test_a_download_tells_its_progress_over_all_shards(tmp_path):
    model = write_tiny_model(tmp_path / "model", inner=4096, shards=2)
    with hub(model) as (endpoint, _):
        environment = os.environ | {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": str(tmp_path / "cache")}
        seen = json.loads(subprocess.check_output([sys.executable, "-c", DOWNLOAD], env=environment))
    size = sum(file.stat().st_size for file in model.glob("*.safetensors"))
    assert seen == sorted(seen)
    assert seen[0][0] == 0
    assert seen[-1] == pytest.approx([size, size], rel=0.01)


FETCH_TOKENIZER = """
from hotseat_engine.checkpoint.files import tokenizer_files_of
from hotseat_engine.checkpoint.sources.folder import Folder
from hotseat_engine.checkpoint.sources.hub import Hub
source = Hub("org/open", "main")
print("\\n".join(sorted(Folder(source.fetch(tokenizer_files_of(source), lambda *_: None), "main").files)))
"""


def test_every_file_in_which_a_tokenizer_or_a_template_may_be_is_fetched(tmp_path):
    wanted = ["additional_chat_templates/tool_use.jinja", "chat_template.json", "processor_config.json"]
    wanted += ["tokenizer.model"]
    for name in [*wanted, "README.md", "original/tokenizer.model"]:
        (file := tmp_path / "model" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(name)
    with hub(tmp_path / "model") as (endpoint, _):
        environment = os.environ | {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": str(tmp_path / "cache")}
        fetched = subprocess.check_output([sys.executable, "-c", FETCH_TOKENIZER], env=environment, text=True)
    assert fetched.split() == wanted
