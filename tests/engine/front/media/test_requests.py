"""From a body with images, through a real gateway and front, to the message that a worker gets."""

import asyncio
import contextlib
import json
import shutil

import aiohttp
import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForImageTextToText

from hotseat_engine.config.media_flags import TileRoom
from hotseat_engine.contract import MARKS_HEADER, RESUME_FIELD
from hotseat_engine.ipc.messages import Generate, Token
from tests.engine.adapted import save_adapter
from tests.engine.front.http.scripted import doors, prepared_model
from tests.engine.front.media.pictures import file_of, part_of, text, user
from tests.engine.vision_models import IMAGE_TOKEN, picture, reference_inputs, save_vision

CHAT = "/v1/chat/completions"
# The second is too large for Qwen's processor, and the third too small, with three rows like its channels.
PICTURES = [picture(40, 24), picture(90, 150, seed=1), picture(5, 3, seed=2)]
ONE = [user(part_of(PICTURES[0]), text("What is this?"))]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    made = {}

    def model(name):
        if name not in made:
            folder = tmp_path_factory.mktemp("vision")
            save_vision(name, folder, max_position_embeddings=1024)
            made[name] = folder, stack.enter_context(prepared_model(folder))
        return made[name]

    with contextlib.ExitStack() as stack:
        yield model


class Client:
    """It asks the gateway, and keeps what the worker is sent. The worker answers at once, unless `busy`."""

    def __init__(self, both):
        self.both, self.sent, self.busy = both, [], False
        both.replica.journal.connect(self._work)

    def _work(self, message):
        if isinstance(message, Generate):
            self.sent.append(message)
            if not self.busy:
                asyncio.get_running_loop().call_soon(self.finish, message)

    def finish(self, message):
        self.both.replica.journal.record([Token(message.request_id, 64, "length", 0)])

    async def post(self, messages, path=CHAT, port=None, headers=None, **fields):
        url, body = (
            f"http://127.0.0.1:{port or self.both.gateway}{path}",
            {"model": "m", "messages": messages},
        )
        async with aiohttp.request("POST", url, json=body | fields, headers=headers) as answer:
            return answer.status, await answer.text()

    async def ask(self, messages, path=CHAT, **fields):
        status, answer = await self.post(messages, path, **fields)
        assert status == 200, answer
        return json.loads(answer)

    async def refusal(self, messages, **fields):
        before = len(self.sent)
        status, answer = await self.post(messages, **fields)
        assert (status, len(self.sent)) == (400, before), answer
        return json.loads(answer)["error"]["message"]

    async def until_sent(self, count):
        async with asyncio.timeout(60):
            while len(self.sent) < count:
                await asyncio.sleep(0.01)


@pytest.fixture
def client_of(models, tmp_path):
    @contextlib.asynccontextmanager
    async def client_of(name="qwen3-vl", *flags, prepared=None):
        async with doors(prepared or models(name)[1], tmp_path, *flags) as both:
            yield Client(both)

    return client_of


def normalized(tile):
    pixels = tile.pixels
    levels = np.frombuffer(pixels.data, np.uint8).reshape(pixels.height, pixels.width, 3)
    return (levels / 255 - pixels.mean) / pixels.std


def as_pixel_values(name, tile):
    """A tile in the layout of transformers' processor."""
    values = normalized(tile)
    height, width, _ = values.shape
    if name == "qwen3-vl":
        patches = values.reshape(height // 8, 2, 4, width // 8, 2, 4, 3, 1).repeat(2, -1)
        return patches.transpose(0, 3, 1, 4, 6, 7, 2, 5).ravel()
    if name == "gemma 4":
        patches = values.reshape(height // 2, 2, width // 2, 2, 3).swapaxes(1, 2).ravel()
        return np.pad(patches, (0, 70 * 36 * 3 - len(patches)))
    return values.transpose(2, 0, 1).ravel()


@pytest.mark.parametrize("name", ["idefics3", "qwen3-vl", "gemma 3", "gemma 4"])
async def test_tokens_and_pixels_are_those_of_transformers_processor(models, client_of, name):
    def chat(first, second, third):
        return [
            {"role": "system", "content": "Be brief."},
            user(text("This"), text(" one:\n"), first, second, text("\nand?")),
            {"role": "assistant", "content": "Noise."},
            user(third),
        ]

    expected = reference_inputs(models(name)[0], chat(*[{"type": "image"}] * 3), PICTURES)
    tokens, messages = expected["input_ids"][0].tolist(), chat(*map(part_of, PICTURES))
    async with client_of(name) as client:
        assert (await client.ask(messages, "/tokenize"))["tokens"] == tokens
        assert client.sent == []
        assert (await client.ask(messages))["usage"]["prompt_tokens"] == len(tokens)
    (sent,) = client.sent
    assert sent.tokens == tokens
    places = [place for tile in sent.tiles for place in range(tile.start, tile.stop)]
    assert places == [place for place, token in enumerate(tokens) if token == IMAGE_TOKEN]
    values = np.concatenate([as_pixel_values(name, tile) for tile in sent.tiles])
    np.testing.assert_allclose(values, expected["pixel_values"].ravel(), atol=1e-6)


@pytest.mark.parametrize("name", ["idefics3", "gemma 3"])
async def test_a_spelled_image_token_stays_text(models, client_of, name):
    words = "Are <image>, <start_of_image> and <image_soft_token> tags?"
    tokenizer = models(name)[1].tokenizer
    async with client_of(name) as client:
        await client.ask([user(text(words), part_of(PICTURES[0]), text(words))])
        await client.ask([user(text(words))])
    for sent, times in zip(client.sent, (2, 1), strict=True):
        assert sent.tokens.count(IMAGE_TOKEN) == sum(tile.stop - tile.start for tile in sent.tiles)
        plain = [token for token in sent.tokens if token not in tokenizer.special]
        assert tokenizer.decode(plain).count(words) == times


async def test_images_stay_with_their_tool_results_when_those_are_reordered(client_of):
    calls = [{"id": name, "function": {"name": "look", "arguments": "{}"}} for name in "ab"]
    results = [
        {"role": "tool", "tool_call_id": name, "content": [text(name), part_of(image)]}
        for name, image in zip("ba", PICTURES, strict=False)
    ]
    async with client_of() as client:
        await client.ask([user(text("Look.")), {"role": "assistant", "tool_calls": calls}, *results])
        await client.ask([user(part_of(PICTURES[1]), part_of(PICTURES[0]))])
    in_results, in_order = ([tile.digest for tile in sent.tiles] for sent in client.sent)
    assert in_results == in_order
    assert len(set(in_order)) == 2


async def test_idefics3_has_its_processors_template_though_that_takes_only_parts(models, client_of, tmp_path):
    folder = shutil.copytree(models("idefics3")[0], tmp_path / "model")
    parts = "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }};{% endfor %}"
    template = "{% for m in messages if m.role == 'user' or m.content[0].text %}" + parts + "{% endfor %}"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    with prepared_model(folder) as prepared:
        async with client_of(prepared=prepared) as client:
            answer = await client.ask(
                [*ONE, {"role": "assistant", "content": "a"}, user(text("b"))], "/tokenize"
            )
        assert prepared.tokenizer.decode(answer["tokens"]).endswith("_image>;What is this?;a;b;")


async def test_a_role_whose_image_parts_the_template_drops_has_them_in_its_text(models, client_of):
    image = "{{ '(<|image_pad|>)' if p.type == 'image' and m.role == 'user' }}"
    template = (
        "{% for m in messages %}{% for p in m.content %}{{ p.text }}" + image + "{% endfor %}{% endfor %}"
    )
    messages = [{"role": "system", "content": [text("a"), text("b"), part_of(PICTURES[2])]}, *ONE]
    with prepared_model(models("qwen3-vl")[0], f"--chat-template={template}") as prepared:
        async with client_of(prepared=prepared) as client:
            prompt = prepared.tokenizer.decode((await client.ask(messages, "/tokenize"))["tokens"])
    runs = prompt.replace("<|image_pad|>", "#")
    assert runs == f"a\nb<|vision_start|>{'#' * 6}<|vision_end|>({'#' * 15})What is this?"


async def test_a_picture_has_one_digest_however_it_is_sent(client_of):
    url = part_of(PICTURES[0])["image_url"]["url"]

    async def serve(_):
        return web.Response(body=file_of(PICTURES[0]))

    app = web.Application()
    app.router.add_get("/a.png", serve)
    async with TestServer(app) as host, client_of("qwen3-vl", "--allowed-media-domains=127.0.0.1") as client:
        parts = [
            {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
            {"type": "image_url", "image_url": url},
            {"type": "input_image", "image_url": url},
            {"image_url": url},
            part_of(file_of(PICTURES[0], "WEBP", lossless=True)),
            part_of(f"http://127.0.0.1:{host.port}/a.png"),
        ]
        await client.ask([user(*parts)])
        message = await client.refusal([user(parts[-1], part_of(f"http://localhost:{host.port}/a.png"))])
    assert "content.1.image_url: it names the host localhost" in message
    assert [tile.digest for tile in client.sent[0].tiles] == [client.sent[0].tiles[0].digest] * len(parts)


async def test_what_cannot_be_served_gets_a_400_that_names_it_and_reaches_no_worker(client_of, tmp_path):
    (local := tmp_path / "a.png").write_bytes(whole := file_of(PICTURES[0]))
    good = part_of(whole)
    cases = [
        ([good, part_of(whole[:-200])], "messages.0.content.1.image_url: the image is damaged"),
        ([part_of(b"text")], "not a PNG, JPEG, WebP or GIF"),
        ([part_of(str(local))], "Local paths are never read"),
        ([part_of(local.as_uri())], "Local paths are never read"),
        ([part_of(picture(402, 2))], "cannot take 402 by 2 pixels"),
        ([good] * 21, "messages.0.content.20.image_url: --limit-mm-per-prompt allows 20 images"),
        ([part_of(PICTURES[1])] * 20, "maximum context length is 1024"),
        ([{"type": "image_url"}], "messages.0.content.0.image_url: Field required"),
        ([{"type": "video_url", "video_url": {"url": "data:,"}}], "video and sound are not supported"),
        ([{"type": "input_audio", "input_audio": {"data": ""}}], "video and sound are not supported"),
        ([{"type": "file", "file": {}}], "must be text or image_url, and not file"),
    ]
    async with client_of("qwen3-vl", "--limit-mm-per-prompt=image=20") as client:
        for parts, words in cases:
            assert words in await client.refusal([user(*parts)])


async def test_a_model_without_a_tower_says_why_it_takes_no_images(models, client_of, tiny_model):
    for folder, flags, words in [
        (tiny_model, [], "this model takes no images: it has no vision tower"),
        (
            models("qwen3-vl")[0],
            ['--limit-mm-per-prompt={"image": 0}'],
            "--limit-mm-per-prompt allows 0 images",
        ),
    ]:
        with prepared_model(folder, *flags) as prepared:
            async with client_of(None, *flags, prepared=prepared) as client:
                assert words in await client.refusal(ONE)


async def test_an_adapter_that_changes_the_tower_serves_text_and_refuses_images(models, client_of, tmp_path):
    folder, prepared = models("qwen3-vl")
    reference = AutoModelForImageTextToText.from_pretrained(folder)
    save_adapter(reference, tmp_path / "eyes", target_modules=["q_proj", "qkv"])
    save_adapter(reference, tmp_path / "words", target_modules=["q_proj"])
    # PEFT starts each B at zero, and leaves the tower's so if it is trained on text alone.
    untrained = shutil.copytree(tmp_path / "eyes", tmp_path / "untrained") / "adapter_model.safetensors"
    tensors = load_file(untrained)
    save_file({name: x * ("qkv.lora_B" not in name) for name, x in tensors.items()}, untrained)
    listed = [f"{name}={tmp_path / name}" for name in ("eyes", "words", "untrained")]
    async with client_of("qwen3-vl", "--lora-modules", *listed) as client:
        await client.both.replica.adapters.start(prepared.setups)
        fields = {"port": client.both.engine}
        await client.ask([user(text("Hi"))], model="eyes", **fields)
        message = await client.refusal(ONE, model="eyes", **fields)
        for name in ("m", "words", "untrained"):
            await client.ask(ONE, model=name, **fields)
    assert "content.0.image_url: adapter eyes takes no images" in message
    assert "model.visual.blocks.0.attn.qkv.lora_B" in message


async def test_a_request_waits_for_room_for_its_tiles_and_one_that_leaves_frees_its_own(
    models, client_of, monkeypatch
):
    monkeypatch.setattr(models("qwen3-vl")[1].image_processor, "room", TileRoom(2 * 40 * 24 * 3, 2**20))
    async with client_of() as client:
        assert "fewer choices" in await client.refusal(ONE, n=3)
        await client.refusal(ONE, max_tokens=5000)
        client.busy = True
        leaving = asyncio.create_task(client.ask(ONE, n=2))
        await client.until_sent(2)
        waiting = [asyncio.create_task(client.ask(ONE)) for _ in range(3)]
        await client.refusal([user(part_of(b"text"))])
        await asyncio.sleep(0.1)
        assert len(client.sent) == 2
        leaving.cancel()
        await client.until_sent(4)
        await asyncio.sleep(0.1)
        assert len(client.sent) == 4
        client.busy = False
        for message in client.sent[2:]:
            client.finish(message)
        assert len(await asyncio.gather(*waiting)) == 3


async def test_a_stream_does_not_resume_with_another_image_of_the_same_size(client_of):
    async with client_of() as client:
        fields = {"port": client.both.engine, "headers": {MARKS_HEADER: "1"}, "stream": True}
        client.busy = True
        stream = asyncio.create_task(client.post(ONE, **fields))
        await client.until_sent(1)
        client.both.replica.journal.record([Token(client.sent[0].request_id, 64, None, 0)])
        client.finish(client.sent[0])
        client.busy = False
        marks = [json.loads(line[6:]) for line in (await stream)[1].splitlines() if line.startswith(":mark")]
        origin = next(mark["origin"] for mark in marks if mark.get("origin"))
        fields[RESUME_FIELD] = {"origin": origin, "choices": {"0": {"tokens": [64]}}}
        assert (await client.post(ONE, **fields))[0] == 200
        other = [user(part_of(picture(40, 24, seed=9)), ONE[0]["content"][1])]
        status, answer = await client.post(other, **fields)
    assert (status, "an image changed" in answer) == (409, True)


async def test_a_phones_photo_passes_the_gateway(client_of):
    photo = file_of(picture(400, 300).resize((4000, 3000), 0), "JPEG").ljust(8 * 2**20, b"\0")
    async with client_of() as client:
        await client.ask([user(part_of(photo))])
    (tile,) = client.sent[0].tiles
    assert (tile.pixels.width, tile.pixels.height) == (72, 48)


async def test_an_image_in_a_message_or_a_result_is_the_same_in_every_api(client_of):
    url = part_of(PICTURES[0])["image_url"]["url"]
    chat = [
        *ONE,
        {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look", "arguments": "{}"}}]},
        {"role": "tool", "tool_call_id": "a", "content": [part_of(url)]},
    ]
    part = {"type": "input_image", "image_url": url}
    items = [
        user(part, {"type": "input_text", "text": "What is this?"}),
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": [part]},
    ]
    block = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": url.split(",")[1]},
    }
    messages = [
        user(block, text("What is this?")),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]},
        user({"type": "tool_result", "tool_use_id": "a", "content": [block]}),
    ]
    async with client_of() as client:
        await client.ask(chat)
        await client.ask(None, "/v1/responses", input=items)
        await client.ask(messages, "/v1/messages", max_tokens=1)
        counted = await client.ask(messages, "/v1/messages/count_tokens")
    first, *others = [(sent.tokens, [tile.digest for tile in sent.tiles]) for sent in client.sent]
    assert (others, len(first[1]), counted) == ([first, first], 2, {"input_tokens": len(first[0])})
