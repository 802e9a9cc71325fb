"""Images with the families' published chat templates, and with real weights."""

import json
import threading

import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from hotseat_engine.front.apis.openai.parser import parse_chat
from hotseat_engine.front.apis.openai.protocol import ChatRequest
from hotseat_engine.front.inputs.prompts import tokenize_prompts
from tests.engine.front.chat.test_published_templates import file_in_wheel
from tests.engine.front.http.scripted import prepared_model
from tests.engine.front.media.pictures import file_of, part_of, text, user
from tests.engine.vision_models import picture, reference_inputs, save_vision
from tests.processes import engine_alone

pytestmark = pytest.mark.long

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEMPLATES = {
    "qwen3_vl": "qwen3-vl",
    "qwen3_5_think": "qwen3.5",
    "gemma3": "gemma 3",
    "gemma4": "gemma 4 unified",
    "idefics3": "idefics3",
}


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_published_template_gives_transformers_prompt_and_shows_every_roles_images(template, tmp_path):
    save_vision(TEMPLATES[template], tmp_path, max_position_embeddings=8192)
    (tmp_path / "chat_template.jinja").write_text(
        file_in_wheel("trl", "1.20.0", f"trl/chat_templates/{template}.jinja")
    )
    images = [picture(seed=seed) for seed in range(4)]

    def chat(first, second, third, fourth):
        system = {"role": "system", "content": [text("Be brief.")]}
        reply = {"role": "assistant", "content": [text("Noise.")]}
        return [
            system,
            user(first, text(" These \n"), text("two"), second),
            reply,
            user(text("and"), third, fourth),
        ]

    def agent(first, second, third, fourth):
        call = {
            "role": "assistant",
            "tool_calls": [{"id": "a", "function": {"name": "look", "arguments": "{}"}}],
        }
        return [
            {"role": "system", "content": [text("Mind"), first]},
            user(second),
            {"role": "assistant", "content": [text("Like"), third]},
            user(text("Look.")),
            call,
            {"role": "tool", "tool_call_id": "a", "content": [fourth]},
        ]

    with prepared_model(tmp_path) as prepared:
        pictures = list(map(prepared.image_processor.picture_of, images))

        def prompt_of(messages, **fields):
            request = parse_chat(ChatRequest.model_validate({"messages": messages} | fields))
            return tokenize_prompts(prepared, request, threading.Event(), pictures)

        ours = chat(*map(part_of, images))
        # Gemma 4's template puts a space after each part of a system message, and none after a plain text.
        theirs = chat(*[{"type": "image"}] * 4)
        theirs[0]["content"] = "Be brief." if template == "gemma4" else theirs[0]["content"]
        assert prompt_of(ours).tokens == reference_inputs(tmp_path, theirs, images)["input_ids"].tolist()
        for tools in ([], [{"function": {"name": "look"}}]):
            tiles = prompt_of(agent(*map(part_of, images)), tools=tools).tiles
            assert [tile.digest for tile in tiles] == [
                tile.digest for each in pictures for tile in each.tiles
            ]


def test_smolvlm_gives_transformers_tokens_for_a_photo_that_was_stored_on_its_side(tmp_path):
    # So wide a picture has five tiles, where a square one has seventeen.
    image = Image.new("RGB", (800, 200), "white")
    ImageDraw.Draw(image).text((60, 20), "OPEN 24", fill="red", font_size=150)
    exif = Image.Exif()
    exif[0x0112] = 6
    photo = file_of(image.transpose(Image.Transpose.ROTATE_90), exif=exif)
    question = text("What does the sign say?")

    processor = transformers.AutoProcessor.from_pretrained(SMOL_VLM, backend="pil")
    prompt = processor.apply_chat_template([user({"type": "image"}, question)], add_generation_prompt=True)
    inputs = processor(text=prompt, images=[image], return_tensors="pt")
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOL_VLM, dtype=torch.float32)
    length = inputs["input_ids"].shape[1]
    expected = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, length:].tolist()

    messages = [user(part_of(photo), question)]
    with engine_alone(tmp_path, SMOL_VLM, "--dtype=float32", "--device=cpu:2Gi") as engine:
        prompt_tokens = json.loads(engine.http("/tokenize", {"messages": messages})[1])["tokens"]
        answer = engine.api.chat.completions.create(
            model="m", messages=messages, max_tokens=12, temperature=0
        )
    assert prompt_tokens == inputs["input_ids"][0].tolist()
    assert answer.choices[0].message.content == processor.decode(expected, skip_special_tokens=True)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (length, len(expected))
    assert "24" in answer.choices[0].message.content
