"""Each family's published chat template, read where it lies, in whole loops of an agent.

Those that the hub does not give to everyone come from the folder that HOTSEAT_TEST_TEMPLATES names, or its
subfolders. Each is a file as in llama.cpp's models/templates or TRL's chat_templates, or else an entry of
Xinference's llm_family.json.
"""

import json
import os
from pathlib import Path
from random import Random

import pytest
from huggingface_hub import hf_hub_download

from tests.engine.front.chat.agent import CALLS, MARKERS, Model, write_vocabulary_with
from tests.engine.front.chat.loops import run_loop
from tests.models import GRANITE_350M, SMOL_135M

pytestmark = pytest.mark.long

# How each model writes calls and thoughts.
ON_THE_HUB = {
    SMOL_135M: ("hermes", None),
    GRANITE_350M: ("hermes", None),
    "ibm-granite/granite-3.1-1b-a400m-instruct": ("granite", None),
    "ibm-granite/granite-3.3-2b-instruct": ("granite", "granite 3.3"),
}
IN_THE_FOLDER = {
    "meta-llama-Llama-3.1-8B-Instruct": ("llama", None),
    "meta-llama-Llama-3.2-3B-Instruct": ("llama", None),
    "meta-llama-Llama-3.3-70B-Instruct": ("llama", None),
    "llama-2-chat": ("hermes", None),
    "llama3": ("hermes", None),
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": ("hermes", "think"),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": ("hermes", "think"),
    "mistral-instruct-v0.2": ("hermes", None),
    "mistral-instruct-v0.3": ("mistral 7B", None),
    "mistralai-Mistral-Nemo-Instruct-2407": ("mistral", None),
    "Mistral-Small-3.2-24B-Instruct-2506": ("mistral with ids", None),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("mistral named", "mistral"),
    "unsloth-mistral-Devstral-Small-2507": ("mistral named", None),
    "Qwen-Qwen2.5-7B-Instruct": ("hermes", None),
    "Qwen-QwQ-32B": ("hermes", "think"),
    "Qwen-Qwen3-0.6B": ("hermes", "think"),
    "qwen3_instruct_2507": ("hermes", None),
    "qwen3_vl": ("hermes", None),
    "Qwen3-Next-Instruct": ("hermes", None),
    "Qwen3-Next-Thinking": ("hermes", "think"),
    "Qwen3-Coder": ("xml", None),
    "Qwen3.5-4B": ("xml", "think"),
    "google-gemma-2-2b-it": ("hermes", None),
    "gemma3": ("hermes", None),
    "google-gemma-4-31B-it": ("gemma", "gemma"),
    "diffusion_gemma": ("gemma", "gemma"),
}


def templates_in(folder, name):
    yield from (file.read_text() for file in folder.rglob(f"{name}.jinja"))
    for file in folder.rglob("llm_family.json"):
        yield from (
            each["chat_template"] for each in json.loads(file.read_text()) if each["model_name"] == name
        )


def check(model, calls_as, thoughts_as):
    for seed in range(3):
        run_loop(model, calls_as, thoughts_as, Random(seed))
    # The template shows a call as the script wrote it, so the script is true to the model.
    call = CALLS[calls_as]([("weather", {"city": "Oslo", "days": 2, "hourly": True})])
    question = [{"role": "user", "content": "How is the weather?"}]
    turn = model.ask(question)
    answer = turn.answer(("</think>" if turn.reply_format.opened else "") + call)
    answer.calls[0]["id"] = "a1B2c3D4e"
    assert call.removesuffix("}]") in model.ask([*question, *answer.sent_back()]).prompt


@pytest.mark.parametrize("name", ON_THE_HUB)
def test_a_loop_goes_on_with_a_models_own_template_and_tokens(name):
    hf_hub_download(name, "tokenizer_config.json")
    if name == GRANITE_350M:
        hf_hub_download(name, "chat_template.jinja")
    check(Model(Path(hf_hub_download(name, "tokenizer.json")).parent), *ON_THE_HUB[name])


@pytest.mark.parametrize("name", IN_THE_FOLDER)
def test_a_loop_goes_on_with_a_published_template(name, marked, tmp_path):
    folder = os.environ.get("HOTSEAT_TEST_TEMPLATES")
    if not (source := folder and next(templates_in(Path(folder), name), None)):
        pytest.skip(f"HOTSEAT_TEST_TEMPLATES names no folder that has the template {name}")
    calls_as, thoughts_as = IN_THE_FOLDER[name]
    vocabulary = write_vocabulary_with(tmp_path, MARKERS[:4]) if calls_as == "hermes" else marked
    check(Model(vocabulary, source), calls_as, thoughts_as)
