"""Checkpoints from gptqmodel, auto-round and ModelOpt give the logits of the weights that those read back."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.engine.models.formats.compare import (
    DENSE_CUTS,
    EXPERT_CUTS,
    assert_serves,
    encodings,
    reference_logits,
)

# The first run also installs the libraries.
pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

# They run on this environment's torch and transformers, so pip is not asked for their dependencies.
PACKAGES = """
    auto-round==0.16.1 gptqmodel==7.7.0 nvidia-modelopt==0.49.0 datasets==5.2.0 defuser==0.0.28
    device-smi==0.5.7 dill==0.4.1 logbar==0.4.15 multiprocess==0.70.19 ninja==1.13.2 omegaconf==2.4.0
    pandas==3.1.2 pillow==13.0.0 pulp==3.3.2 py-cpuinfo==9.0.0 pyarrow==27.0.0 pypcre==0.6.4 scipy==1.17.1
    threadpoolctl==3.8.0 tokenicer==0.0.14 torchao==0.18.0 xxhash==4.1.0
"""
DYNAMIC = {r"-:.*k_proj": {}, r"+:.*(v|down)_proj": {"bits": 8, "group_size": 16}}
DENSE, MOE, PACKED = "biases, no groups", "qwen3 moe", "packed_by_gptqmodel"
# The plain model, the function of `writers.py` with its settings, and how the first q, k and v are packed.
CASES = {
    "awq": (MOE, PACKED, {"layout": "gemm"}, ["int4"]),
    "gptq": (MOE, PACKED, {}, ["int4"]),
    "gptq v2": (MOE, PACKED, {"layout": "gptq_v2"}, ["int4"]),
    "gptq with one group": (MOE, PACKED, {"group_size": -1, "desc_act": True, "sym": True}, ["int4"]),
    "gptq with desc_act": (MOE, PACKED, {"desc_act": True}, ["int4"] * 3),
    "gptq in 8 bits with desc_act": (MOE, PACKED, {"bits": 8, "desc_act": True}, ["int8"] * 3),
    "gptq with dynamic": (MOE, PACKED, {"dynamic": DYNAMIC}, ["int4", None, "int8"]),
    "gptq, calibrated": (DENSE, "calibrated_by_gptqmodel", {}, ["int4"] * 3),
    "auto-round's awq": (
        DENSE,
        "by_auto_round",
        {"export": "auto_awq", "layout": "gemm", "sym": False},
        ["int4"],
    ),
    "auto-round's gptq": (DENSE, "by_auto_round", {"export": "auto_gptq", "layout": "gptq"}, ["int4"]),
    "modelopt fp8": (DENSE, "by_modelopt", {"recipe": "FP8_DEFAULT_CFG"}, ["fp8"]),
    "modelopt fp8 by channel": (DENSE, "by_modelopt", {"recipe": "FP8_PER_CHANNEL_PER_TOKEN_CFG"}, ["fp8"]),
    "modelopt fp8 in blocks": (
        "granite",
        "by_modelopt",
        {"recipe": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"},
        ["fp8"],
    ),
    "modelopt nvfp4": (MOE, "by_modelopt", {"recipe": "NVFP4_DEFAULT_CFG"}, ["fp4"]),
}


def libraries():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hotseat-tests" / "quantizers"
    if not (record := cache / "packages.txt").exists() or record.read_text() != PACKAGES:
        install = ["install", "--quiet", "--no-deps", "--no-compile", "--upgrade", f"--target={cache}"]
        subprocess.run([sys.executable, "-m", "pip", *install, *PACKAGES.split()], check=True)
        record.write_text(PACKAGES)
    return cache


@pytest.fixture(scope="module")
def written(plain, tmp_path_factory):
    folders = {case: tmp_path_factory.mktemp("written") for case in CASES}
    jobs = [
        (writer, str(plain(name)), str(folders[case]), settings)
        for case, (name, writer, settings, _) in CASES.items()
    ]
    path = os.pathsep.join(map(str, (Path(__file__).parents[4], libraries())))
    variables = {
        "PYTHONPATH": path,
        "HF_HUB_OFFLINE": "1",
        "GPTQMODEL_CPU_WORKERS": "2",
        "TORCH_COMPILE_DISABLE": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, "-m", f"{__package__}.writers", json.dumps(jobs)]
    # gptqmodel leaves logs in its working folder.
    subprocess.run(command, env=os.environ | variables, cwd=tmp_path_factory.mktemp("logs"), check=True)
    return folders


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_stays_packed_and_gives_its_writers_logits_on_every_cut(case, written):
    name, *_, packed = CASES[case]
    folder, expected = written[case] / "model", reference_logits(written[case] / "unpacked")
    assert_serves(folder, expected, EXPERT_CUTS if name == MOE else DENSE_CUTS)
    found = encodings(folder, ranks=4)
    assert found["layers.0.qkv"] == packed
    assert name != MOE or found["layers.1.experts.gate_up"] == packed[:1]
