"""Models in buckets. A real S3 server also answers for Google's XML API, and Azure is a stand-in.

Every store is given its credentials and a loopback endpoint, so the library asks no metadata service.
"""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from hotseat_engine.checkpoint.inspect import inspect
from hotseat_engine.checkpoint.sources import cache, object_store, ranges
from hotseat_engine.checkpoint.sources.bucket import Bucket
from hotseat_engine.errors import Unservable
from tests.adapters import write_tiny_adapter
from tests.models import write_tiny_model
from tests.operator.local.machines import write
from tests.operator.resources import manifest
from tests.processes import engine_alone, serving
from tests.seaweed import BUCKET, SECRET_KEY, s3_server
from tests.standins import stores

RANGE = 2**18
WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its weights are 6.4 MB, which is uploaded in two parts."""
    return write_tiny_model(tmp_path_factory.mktemp("models") / "chat", inner=8192)


@pytest.fixture(scope="module")
def url(s3, folder):
    return s3.upload(folder, "chat")


@pytest.fixture(autouse=True)
def environment(s3, model_cache, monkeypatch):
    def give(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "AZURE_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setattr(ranges, "RANGE_BYTES", RANGE)
    monkeypatch.setitem(object_store._RETRIES, "max_retries", 0)
    give(**s3.variables)
    return give


def downloaded(url, progress=lambda done, total: None):
    return inspect(url, "main", "auto").download(progress)


def same(copy, folder):
    return all((copy / file.name).read_bytes() == file.read_bytes() for file in folder.iterdir())


def refusal(url):
    with pytest.raises(Unservable) as raised:
        downloaded(url)
    return raised.value.problem


def test_a_model_is_sized_from_its_header_and_then_downloaded_in_parallel_ranges(
    s3, url, folder, environment
):
    asked, seen, together = [], [], threading.Barrier(8, timeout=60)

    def before(name, span):
        if name == WEIGHTS:
            asked.append(span)
            # These are answered only once all eight have been asked for.
            if 0 < span[0] <= 8 * RANGE:
                together.wait()

    with stores.relay(s3.url, before) as endpoint:
        environment(AWS_ENDPOINT_URL=endpoint)
        checkpoint, size = inspect(url, "main", "auto"), (folder / WEIGHTS).stat().st_size
        assert asked == [(0, 2**17)] and checkpoint.source.download_bytes([WEIGHTS]) == size
        assert checkpoint.spec == inspect(str(folder), "main", "auto").spec
        assert same(checkpoint.download(lambda *progress: seen.append(progress)), folder)
    assert seen == sorted(seen) and seen[-1][0] == seen[-1][1] > size


def test_a_download_goes_on_where_it_failed_and_a_whole_copy_outlasts_the_server(
    s3, url, folder, environment
):
    served, failing = [], [True]

    def before(name, span):
        if failing and span[0] == 20 * RANGE:
            return 503
        served.extend([span] if name == WEIGHTS and span[0] else [])
        return None

    with stores.relay(s3.url, before) as endpoint:
        environment(AWS_ENDPOINT_URL=endpoint)
        problem = refusal(url)
        assert (problem.reason, problem.transient, "503" in problem.message) == ("DownloadFailed", True, True)
        failing.clear()
        assert same(downloaded(url), folder)
        assert len(served) == len(set(served)) == (folder / WEIGHTS).stat().st_size // RANGE
    assert same(downloaded(url), folder)


def test_engines_that_share_a_cache_download_a_file_once(s3, url, folder, environment):
    served = []
    with (
        stores.relay(s3.url, lambda name, span: served.append(span[0])) as endpoint,
        ThreadPoolExecutor() as pool,
    ):
        environment(AWS_ENDPOINT_URL=endpoint)
        assert all(same(copy, folder) for copy in pool.map(downloaded, [url] * 3))
    assert served.count(RANGE) == 1


def test_overwritten_weights_are_never_mixed_and_leave_a_running_engines_copy_alone(s3, tmp_path):
    old, new, newer = (write_tiny_model(tmp_path / str(seed), seed=seed) for seed in range(3))
    first = downloaded(url := s3.upload(old, "latest"))
    s3.upload(new, "latest")
    checkpoint = inspect(url, "main", "auto")
    s3.upload(newer, "latest")
    with pytest.raises(Unservable, match="overwritten while it was read"):
        checkpoint.download(lambda done, total: None)
    second = downloaded(url)
    assert same(first, old) and same(second, newer)
    assert (first / "tokenizer.json").samefile(second / "tokenizer.json")


@pytest.mark.parametrize("prefix", ["team a/llama+chat=1", "modèles/100%/[v2]#3"])
def test_odd_characters_in_a_url_and_whitespace_around_a_secret_are_accepted(
    s3, tmp_path, environment, prefix
):
    url = s3.upload(folder := write_tiny_model(tmp_path / "m", shards=2), prefix)
    environment(**{name: f"\ufeff{value}\r\n" for name, value in s3.variables.items()}, AWS_SESSION_TOKEN="")
    assert same(downloaded(f"{url}/"), folder)


def test_a_stage_in_a_subfolder_is_listed_and_other_folders_are_not(s3):
    for name in ("config.json", "1_Pooling/config.json", "onnx/model.onnx"):
        s3.put(f"embedder/{name}", name.encode())

    source = Bucket(object_store.ObjectStore(f"s3://{BUCKET}/embedder"))
    assert source.files == {"config.json", "1_Pooling/config.json"}
    assert source.path("1_Pooling/config.json").read_text() == "1_Pooling/config.json"


@pytest.mark.parametrize(
    ("given", "variables", "reason", "words"),
    [
        ("s3://weights/cha", {}, "ModelNotFound", "has no files"),
        ("s3://weights/chat/model.safetensors", {}, "ModelNotFound", "Name the folder"),
        ("s3://wieghts/chat", {}, "ModelNotFound", "NoSuchBucket"),
        ("s3://weights/chat", {"AWS_ACCESS_KEY_ID": '"reader"'}, "InvalidArguments", "has quotes"),
        ("s3://weights/../chat", {}, "ModelNotFound", "is not a URL"),
        (
            "s3://weights/chat",
            {"AWS_SECRET_ACCESS_KEY": "wrong"},
            "ModelNotFound",
            "403, SignatureDoesNotMatch",
        ),
        ("s3://weights/chat", {"AWS_ACCESS_KEY_ID": "a\nb"}, "InvalidArguments", "AWS_ACCESS_KEY_ID has"),
        ("s3://weights/chat", {"AWS_ENDPOINT_URL": "127.0.0.1:1"}, "InvalidArguments", "must be a URL"),
    ],
)
def test_a_mistake_is_named(url, environment, given, variables, reason, words):
    environment(**variables)
    problem = refusal(given)
    assert (problem.reason, problem.transient) == (reason, False)
    assert words in problem.message and SECRET_KEY not in problem.message


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda weights: weights[:-1], "its header is for a file of"),
        (lambda weights: b"", "no whole header"),
        (lambda weights: weights[:8] + b"\xff" + weights[9:], "header is corrupt"),
        (lambda weights: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_spoilt_weights_are_refused_before_any_download(s3, tmp_path, spoil, words):
    weights = write_tiny_model(tmp_path / "m") / WEIGHTS
    weights.write_bytes(spoil(weights.read_bytes()))
    with pytest.raises(Unservable, match=words):
        inspect(s3.upload(weights.parent, "spoilt"), "main", "auto")


@pytest.mark.parametrize(
    ("said", "words"),
    [
        ("GET http://host/latest/meta-data/iam/ - status code: 404 Not Found", "no working credentials"),
        ("Received redirect without LOCATION, this normally indicates an incorrect region", "Set AWS_REGION"),
        (
            "Error performing GET https://host/m?sv=1&sig=SIGNATURE in 1s - timed out",
            "host/m in 1s - timed out",
        ),
    ],
)
def test_errors_that_only_a_cloud_gives_are_worded_too(url, said, words):
    assert words in str(object_store.ObjectStore(url)._explain(said, configuring=False))


def test_a_model_downloads_from_google_cloud_storage_and_a_bad_key_is_named(s3, url, folder, environment):
    account = {"private_key": "", "private_key_id": "", "client_email": "", "disable_oauth": True}
    environment(GOOGLE_SERVICE_ACCOUNT_KEY=json.dumps(account), GOOGLE_BASE_URL=s3.url)
    assert same(downloaded(url.replace("s3:", "gs:")), folder)
    environment(GOOGLE_SERVICE_ACCOUNT_KEY="key.json")
    assert "Check GOOGLE_SERVICE_ACCOUNT_KEY" in refusal(url.replace("s3:", "gs:")).message


def test_a_model_downloads_from_azure_and_a_missing_account_or_a_wrong_key_is_named(tmp_path, environment):
    folder, url = write_tiny_model(tmp_path / "blobs" / "chat", inner=1024), f"az://{stores.CONTAINER}/chat"
    with stores.azure(folder.parent) as endpoint:
        environment(AZURE_STORAGE_ENDPOINT=endpoint, AZURE_STORAGE_ACCOUNT_KEY=stores.ACCOUNT_KEY)
        assert "Check AZURE_STORAGE_ACCOUNT_NAME" in refusal(url).message
        environment(AZURE_STORAGE_ACCOUNT_NAME=stores.ACCOUNT)
        assert same(downloaded(url), folder)
        environment(AZURE_STORAGE_ACCOUNT_KEY="d3Jvbmc=")
        assert "403, AuthenticationFailed" in refusal(url).message


def test_a_download_trims_the_copies_that_no_engine_serves(s3, tmp_path, environment):
    urls = [s3.upload(write_tiny_model(tmp_path / name, inner=1024), name) for name in ("a", "b", "c")]
    environment(**{cache.SIZE_VARIABLE: "2Mi"})
    served = downloaded(urls[0])
    left = inspect(urls[1], "main", "auto").source.fetch([WEIGHTS], lambda done, total: None)
    assert left.exists() and downloaded(urls[2]).exists()
    assert same(served, tmp_path / "a") and not left.exists()


@pytest.mark.long
@pytest.mark.parametrize("alone", [True, False])
def test_a_model_and_its_adapter_are_served_from_s3(s3, url, tmp_path, model_cache, alone):
    adapter = s3.upload(write_tiny_adapter(tmp_path / "sql", inner=8192), "sql")
    if alone:
        flags = ["--enable-lora", f"--lora-modules=sql={adapter}"]
        started = engine_alone(tmp_path, url, *flags, HF_HUB_CACHE=str(model_cache))
    else:
        file = write(tmp_path, manifest(model=url, adapters=[{"name": "sql", "model": adapter}]))
        started = serving(
            tmp_path, "hotseat", "up", "-f", file, "--device=cpu:64Mi", HF_HUB_CACHE=str(model_cache)
        )
    with started as server:
        server.wait_until(lambda: alone or "Ready: m" in server.log.read_text())
        server.wait_until(lambda: '"sql"' in server.http("/v1/models")[1])
        base, adapted = (
            server.api.completions.create(model=name, prompt="Hi", max_tokens=4, temperature=0, logprobs=0)
            for name in ("m", "sql")
        )
    assert base.choices[0].logprobs.token_logprobs != adapted.choices[0].logprobs.token_logprobs
