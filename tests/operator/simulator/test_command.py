import json
import math
import struct
from xml.etree import ElementTree

import pytest
import yaml
from typer.testing import CliRunner

from hotseat_operator.cli.main import app
from hotseat_operator.simulator.trace import COLUMNS, read_trace
from tests.operator.simulator.test_replay import EXAMPLE, manifest
from tests.processes import ROOT

TRACE = ROOT / "examples" / "trace.csv"


def simulate(*flags):
    trace = [] if "--trace" in flags else ["--trace", str(TRACE)]
    return CliRunner().invoke(app, ["simulate", *trace, *map(str, flags)], env={"COLUMNS": "200"})


def simulate_briefly(folder, models, *flags, manifests=()):
    """Runs one request for each of these models. Returns the JSON, if there is any, and the whole result."""
    trace, file = folder / "trace.csv", folder / "models.yaml"
    trace.write_text("\n".join([",".join(COLUMNS), *(f"{n},{name},900,9" for n, name in enumerate(models))]))
    file.write_text(yaml.safe_dump_all(manifests))
    arguments = [
        "--trace",
        trace,
        "--no-baselines",
        "-o",
        "json",
        *flags,
        *(["-f", file] if manifests else []),
    ]
    result = CliRunner().invoke(app, ["simulate", *map(str, arguments)])
    return json.loads(result.stdout or "null"), result


def hollow_llama(folder):
    """Llama 3.1 8B's config and header, before a hole in place of its weights."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
    }
    layer = {
        f"self_attn.{name}_proj": [rows, 4096]
        for name, rows in zip("qkvo", (4096, 1024, 1024, 4096), strict=True)
    }
    layer |= {"mlp.gate_proj": [14336, 4096], "mlp.up_proj": [14336, 4096], "mlp.down_proj": [4096, 14336]}
    layer |= {"input_layernorm": [4096], "post_attention_layernorm": [4096]}
    shapes = {"model.embed_tokens": [128256, 4096], "lm_head": [128256, 4096], "model.norm": [4096]}
    shapes |= {f"model.layers.{index}.{name}": shape for index in range(32) for name, shape in layer.items()}
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text("{}")
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)
    return str(folder)


def test_a_manifest_is_sized_by_the_engine_and_the_default_model_is_llama_8b_at_128k(tmp_path):
    llama = manifest("llama", model=hollow_llama(tmp_path / "llama"), servedNames=["meta/llama"])
    flags = "--gpus", 1, "--kv-per-token", "128Ki"
    document, result = simulate_briefly(tmp_path, ["meta/llama", "other"], *flags, manifests=[llama])
    models = document["assumed"]["models"]
    assert models["llama"] == models["other"] | {"sizedBy": "manifest"}
    assert models["other"]["sizedBy"] == "default"
    assert models["other"]["longestTurnBytes"] - models["other"]["leastTurnBytes"] > 15 * 2**30
    assert "model other has no manifest" in result.stderr
    assert "model llama keeps its manifest's value" in result.stderr


def test_a_flag_for_one_model_beats_its_manifest_which_beats_a_flag_for_all(tmp_path):
    patient = {"sharing": {"maxWait": "1m"}}
    manifests = [manifest("a", **patient), manifest("b", **patient), manifest("idle")]
    flags = ["--gpus", 1, "--max-wait", "2s", "--max-wait", "b=3s", "--weights", "9Gi"]
    flags += [f"--weights={name}={size}Gi" for name, size in (("a", 1), ("default/b", 2), ("idle", 3))]
    document, result = simulate_briefly(tmp_path, "abc", *flags, manifests=manifests)
    models = document["assumed"]["models"]
    assert {
        name: (each["maxWaitSeconds"], each["weightsBytes"] / 2**30) for name, each in models.items()
    } == {
        "a": (60, 1),
        "b": (3, 2),
        "c": (2, 9),
        "idle": (2, 3),
    }
    assert "model idle has no request" in result.stderr


def test_a_model_that_cannot_be_sized_here_is_told_of_the_flag(tmp_path):
    _, result = simulate_briefly(tmp_path, "a", "--gpus", 1, manifests=[manifest("a", model="pvc://claim/a")])
    assert result.exit_code == 1
    assert "needs a cluster. To size it by hand, give --weights a=SIZE" in result.stderr


def test_a_name_that_two_manifests_serve_is_refused(tmp_path):
    twins = [manifest(name, servedNames=["chat"]) for name in "ab"]
    _, result = simulate_briefly(tmp_path, ["chat"], "--gpus", 1, manifests=twins)
    assert "model chat could be default/a or default/b" in result.stderr


def test_accents_may_be_stored_either_way_and_names_that_differ_only_in_case_are_noted(tmp_path):
    document, result = simulate_briefly(tmp_path, ["caf\u00e9", "cafe\u0301", "chat", "Chat"], "--gpus", 1)
    assert document["models"] == 3
    assert "'Chat' and 'chat' count as two models" in result.stderr


def test_the_fewest_gpus_bring_enough_host_memory(tmp_path):
    flags = "--target", "99%", "--host-memory", "45Gi", "--gpus-per-host", 2
    document, _ = simulate_briefly(tmp_path, "abcde", *flags)
    assert document["gpus"] == 5
    assert document["assumed"]["hostMemoryNeededBytes"] <= document["assumed"]["hostMemoryBytes"]


def test_a_target_that_no_number_of_gpus_meets_is_an_error(tmp_path):
    _, result = simulate_briefly(tmp_path, "abc", "--target", "100%", "--max-wait", "1ms")
    assert result.exit_code == 1
    assert "no number of GPUs" in result.stderr


def test_a_flag_may_say_the_same_twice(tmp_path):
    flags = "--gpus 1 --gpus=1 --gpu-memory 1Ti --gpu-memory 1024Gi --max-wait 1m --max-wait 60s"
    assert simulate_briefly(tmp_path, "a", *flags.split())[0]["withinMaxWait"] == 1


def test_the_example_is_what_its_generator_makes():
    read = read_trace(TRACE.read_bytes())
    assert [(each.model, each.output) for each in read] == [(each.model, each.output) for each in EXAMPLE]


def test_json_has_the_figures_the_baselines_and_the_fewest_gpus():
    result = json.loads(simulate("--target", "98%", "-o", "json", "--timeline").stdout)
    tried = {each["gpus"]: each["withinMaxWait"] for each in result["fewestGpus"]["tried"]}
    assert tried[result["gpus"] - 1] < 0.98 <= tried[result["gpus"]] == result["withinMaxWait"]
    assert result["requests"] == len(EXAMPLE) > result["swaps"] > 0
    assert result["waitSeconds"]["p50"] < result["waitSeconds"]["p99"] <= result["waitSeconds"]["max"]
    assert [each["withinMaxWait"] < result["withinMaxWait"] for each in result["baselines"]] == [True, True]


def test_a_slower_prefill_and_copy_lengthen_the_median_wait():
    def median(*flags):
        result = simulate("--gpus", 2, "-o", "json", "--no-baselines", *flags)
        return json.loads(result.stdout)["waitSeconds"]["p50"]

    assert median("--prefill-rate", 5000, "--copy-per-gib", "100ms") > 2 * median()


def test_the_timeline_draws_turns_as_text_and_as_svg(tmp_path):
    text = simulate("--gpus", 2, "--timeline", "--start", "5m", "--svg", tmp_path / "turns.svg").stdout
    assert text.startswith("Simulated: ")
    assert "300s" in text
    assert "131,072 tokens" in text
    assert any(line.startswith("gpu-1 model-") and "░█" in line for line in text.splitlines())
    assert len(ElementTree.parse(tmp_path / "turns.svg").findall("{*}rect/{*}title")) > 20


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        ("", 2, "give --gpus"),
        ("--gpus 0", 2, "--gpus"),
        ("--target 99", 2, "99.5%"),
        ("--gpus 1 --weights 15", 2, "79Gi"),
        ("--gpus 1 --decode-step 0", 2, "above zero"),
        ("--gpus 1 --max-wait soon", 2, "batch=30m"),
        ("--gpus 1 --max-wait nobody=1m", 2, "no such model"),
        ("--gpus 1 --weights 80Gi", 1, "Gi on a GPU; the largest has 79Gi"),
        ("--gpus 1 --host-memory 100Gi", 1, "of host memory"),
        ("--gpus 1 --max-model-len 9", 1, "longer than 9 tokens"),
        ("--gpus 1 --gpus 2", 2, "--gpus is given as '1' and as '2'"),
        ("--gpus 1 --moves --no-moves", 2, "--moves and --no-moves conflict"),
        ("--gpus 1 --max-wait 1s --max-wait 2s", 2, "--max-wait is given as"),
        ("--gpus 1 --weights model-00=1Gi --weights model-00=2Gi", 2, "--weights is given as"),
        ("--gpus 1 --no-kv-offload --kv-offloading-size 1Gi", 2, "conflict"),
        ("--gpus 1 --trace absent.csv", 1, "cannot read absent.csv"),
    ],
)
def test_a_bad_flag_is_told_what_to_do(flags, status, words):
    result = simulate(*flags.split())
    assert result.exit_code == status
    assert words in result.stderr


def test_adapters_add_their_slots_and_host_memory_to_a_model_and_their_requests_are_its_own(tmp_path):
    llama = hollow_llama(tmp_path / "llama")
    adapted = manifest("adapted", model=llama, adapters=[{"name": "sql", "model": "org/absent"}])
    manifests = [manifest("plain", model=llama), adapted]
    shown, result = simulate_briefly(tmp_path, ["plain", "sql"], "--gpus", 2, manifests=manifests)
    models = shown["assumed"]["models"]
    assert (list(models), result.stderr) == (["adapted", "plain"], "")
    slots, host = (
        models["adapted"][key] - models["plain"][key] for key in ("weightsBytes", "hostMemoryBytes")
    )
    # At rank 16, an adapter of all the linear layers has 80Mi.
    assert (slots // 2**20, (host - slots) // 2**30) == (8 * 80, 3)
