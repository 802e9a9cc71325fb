"""Embedders, rerankers and vision models under `hotseat up`."""

import json
import subprocess
import sys

import openai
import pytest

from tests.asking import ask, ask_about
from tests.engine.vision_models import picture, save_vision
from tests.operator.local.machines import status, write
from tests.operator.resources import manifest
from tests.processes import ROOT, serving

pytestmark = pytest.mark.long


def test_the_example_answers_a_question_from_documents(tmp_path):
    examples = ROOT / "examples"
    (notes := tmp_path / "notes.txt").write_text(
        "The cat is called Biscuit.\n\nThe spare key is under the blue flowerpot.\n\n" + "Rain falls. " * 400
    )
    with serving(tmp_path, "hotseat", "up", "-f", examples / "rag.yaml", "--device=cpu:900Mi") as up:
        up.wait_until(lambda: "in a browser" in up.log.read_text())
        curls = [line for line in up.log.read_text().splitlines() if "curl " in line]
        answers = [json.loads(subprocess.check_output(curl + " -s", shell=True)) for curl in curls]
        assert [key in each for key, each in zip(("choices", "data", "results"), answers, strict=True)] == [
            True
        ] * 3

        def answer(*arguments):
            command = [sys.executable, examples / "rag.py", *arguments]
            printed = subprocess.check_output(command, env={"OPENAI_BASE_URL": f"{up.url}/v1"}, text=True)
            return printed.partition("Sources:")[0].lower()

        turns = status(up)["gpus"][0]["transitions"]
        assert any(words in answer() for words in ("forty minutes", "40 minutes"))
        assert "blue flowerpot" in answer("Where is the spare key?", notes)
        assert status(up)["gpus"][0]["transitions"] > turns


def test_a_vision_model_with_room_for_text_alone_serves_text_and_says_so(tmp_path):
    save_vision("qwen3-vl", tmp_path / "m", vision={"intermediate_size": 16384})
    file = write(tmp_path, manifest(model=str(tmp_path / "m")))
    with serving(tmp_path, "hotseat", "up", "-f", file, "--device=cpu:8Mi") as up:
        up.wait_until(lambda: "Ready: m" in up.log.read_text())
        assert ask(up.api, 1).completion_tokens == 24
        with pytest.raises(openai.BadRequestError, match="no room for its vision tower"):
            ask_about(up.api, [picture()])
        (model,) = status(up)["models"]
        assert (model["ready"], model["images"], model["reason"]) == (True, False, "TextOnly")
