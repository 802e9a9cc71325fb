"""What a quantized model takes in the image, and how it lives there."""

import msgspec
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from hotseat_engine.models.decoder import Decoder
from hotseat_engine.models.layout import layout
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.weights import image_parts
from hotseat_kernels.checks.trials import Trials
from tests.engine.models.formats.compare import PROMPT
from tests.engine.published import CONFIGS, published
from tests.engine.tiny import setup_of
from tests.models import write_tiny_model
from tests.processes import engine_alone
from tests.quantized import LAYERS, SCHEMES, compress, scheme


@pytest.mark.parametrize("name", CONFIGS)
def test_every_matrix_but_the_embeddings_and_the_convolution_belongs_to_the_format(name):
    _, spec = published(name)
    others = {each.name.split(".")[-1] for each in spec.weights() if len(each.shape) > 1 and not each.matrix}
    assert others <= {"embedding", "layer_embedding", "taps"}


def layer_bytes(folder, **options):
    weights = layout(setup_of(folder, "bfloat16", **options).spec).weights
    return sum(weight.size for weight, _ in weights if weight.matrix and weight.name.startswith("layers."))


@pytest.mark.parametrize(
    ("each", "most"),
    [(scheme("FP8_BLOCK"), 0.52), (scheme("W4A16_ASYM", group_size=32), 0.30), (scheme("NVFP4"), 0.30)],
    ids=["fp8", "int4", "nvfp4"],
)
def test_the_layers_of_a_16_bit_model_shrink_on_every_rank(each, most, plain, tmp_path):
    for file in plain("granite").iterdir():
        if file.suffix == ".safetensors":
            save_file({name: x.bfloat16() for name, x in load_file(file).items()}, tmp_path / file.name)
        else:
            (tmp_path / file.name).write_bytes(file.read_bytes())
    before = layer_bytes(tmp_path)
    assert layer_bytes(tmp_path, quantization="fp8") <= 0.52 * before
    compress(tmp_path, tmp_path, each)
    assert layer_bytes(tmp_path) <= most * before
    assert 2 * layer_bytes(tmp_path, ranks=2) <= 1.02 * most * before


@pytest.fixture(scope="module")
def mixed(plain, tmp_path_factory):
    schemes = {".*k_proj": None, r".*experts\.\d+\.down": scheme("NVFP4"), ".*v_proj": SCHEMES["fp8"]}
    return compress(plain("qwen3 moe"), tmp_path_factory.mktemp("mixed"), schemes | {LAYERS: SCHEMES["int4"]})


def test_the_loader_writes_exactly_the_bytes_that_the_headers_promised(mixed):
    setup = setup_of(mixed, ranks=2)
    written, promised = torch.zeros(2, setup.footprint.weights, dtype=torch.int32)
    for offset, part in image_parts(setup.spec, setup.weight_files):
        written[offset : offset + len(part)] += 1
    for weight, offset in layout(setup.spec).weights:
        promised[offset : offset + weight.size] = 1
    assert torch.equal(written, promised)


def test_a_worker_receives_the_same_format(mixed):
    spec = setup_of(mixed).spec
    received = msgspec.msgpack.decode(msgspec.msgpack.encode(spec), type=ModelSpec)
    assert received == spec
    assert layout(received) == layout(spec)


def test_the_quantized_kernels_are_checked_with_the_models(mixed):
    decoder = Decoder(setup_of(mixed).spec, torch.empty(2**24, dtype=torch.uint8, device="meta"), 16)
    names = {name for name, _ in decoder.checks(Trials(torch.float32, "cpu"), 64)}
    assert {"int4 product", "fp8 product", "experts"} <= names


@pytest.mark.long
def test_a_server_wakes_with_only_the_quantized_bytes_and_gives_the_references_tokens(tmp_path):
    folder, unpacked = write_tiny_model(tmp_path / "model", inner=1024, legible=True), tmp_path / "unpacked"
    weights = setup_of(compress(folder, folder, SCHEMES["int4"], unpacked=unpacked)).footprint.weights
    tokens = AutoModelForCausalLM.from_pretrained(unpacked).generate(
        torch.tensor([PROMPT]), max_new_tokens=16
    )
    expected = AutoTokenizer.from_pretrained(folder).decode(tokens[0, len(PROMPT) :])
    with engine_alone(tmp_path, folder, "--enable-sleep-mode") as server:
        for level in (1, 2):
            before = server.metric("hotseat_copied_bytes_total", kind="weights")
            assert server.http("/sleep", {"level": level})[0] == server.http("/wake_up", b"")[0] == 200
            answer = server.api.completions.create(model="m", prompt=PROMPT, max_tokens=16, temperature=0)
            assert answer.choices[0].text == expected
            assert server.metric("hotseat_copied_bytes_total", kind="weights") - before == weights
