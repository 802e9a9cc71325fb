"""`hotseat apply`, `delete` and `logs`, on a `hotseat up` that starts with no model."""

import http.client
import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import psutil
import pytest
import yaml

from tests.models import write_tiny_model
from tests.operator.commands import hotseat
from tests.operator.local.machines import status, write
from tests.operator.resources import manifest
from tests.processes import BIN, serving

KIND = "modeldeployment.hotseat.dev"


def change(up, *arguments, **options):
    return hotseat(*arguments, f"--url={up.url}", **options)


def apply(up, *manifests):
    return change(up, "apply", "-f", "-", input=yaml.safe_dump_all(manifests))


def overview(up, name):
    return next((each for each in status(up)["models"] if each["name"] == name), None)


def complete(up, model):
    return up.api.completions.create(model=model, prompt="a", max_tokens=4, temperature=0).choices[0].text


def fronts(up, name):
    return [each.pid for each in up.descendants(f"--served-model-name={name}")]


def send(up, method, path, body=None, **headers):
    with closing(http.client.HTTPConnection(up.url.removeprefix("http://"), timeout=60)) as connection:
        connection.request(method, path, body, headers)
        answer = connection.getresponse()
        return answer.status, answer.read().decode()


def following(up, name):
    """Returns once the command has printed its first line."""
    command = [BIN / "hotseat", "logs", name, "-f", f"--url={up.url}"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    assert process.stdout.readline()
    return process


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    with serving(
        tmp_path_factory.mktemp("up"), "hotseat", "up", "--device=cpu:64Mi", "--allowed-origins=*"
    ) as up:
        up.wait_until(lambda: "It has no models yet" in up.log.read_text())
        yield up


def test_a_model_is_added_changed_in_place_and_deleted_without_losing_a_request(up, tmp_path):
    write_tiny_model(tmp_path / "tiny")
    file = write(tmp_path, manifest("live", model="./tiny"))
    assert change(up, "apply", "-f", file).stdout == f"{KIND}/live created\n"
    expected, before = complete(up, "live"), fronts(up, "live")

    assert change(up, "apply", "-f", file).stdout == f"{KIND}/live unchanged\n"
    write(tmp_path, manifest("live", model="./tiny", sharing={"maxWait": "1s"}))
    assert change(up, "apply", "-f", file).stdout == f"{KIND}/live configured\n"

    write(tmp_path, manifest("live", model="./tiny", args=["--max-num-seq=4"]))
    assert "did you mean --max-num-seqs?" in change(up, "apply", "-f", file).stderr
    up.wait_until(lambda: overview(up, "live")["reason"] == "InvalidArguments")
    assert (complete(up, "live"), fronts(up, "live"), len(before)) == (expected, before, 1)
    logged = change(up, "logs", "live").stdout
    assert "[default/live-0] " in logged
    assert "[default/live-size] InvalidArguments: spec.args: --max-num-seq" in logged
    assert "--max-num-seq" in change(up, "status").stdout
    assert overview(up, "live")["rollout"] == "Stuck"

    with closing(http.client.HTTPConnection(up.url.removeprefix("http://"), timeout=60)) as follower:
        follower.request("GET", "/logs?name=live&follow=true")
        followed = follower.getresponse()
        long = {
            "max_tokens": 200,
            "stream_options": {"include_usage": True},
            "extra_body": {"ignore_eos": True},
        }
        stream = up.api.completions.create(model="live", prompt="a", stream=True, **long)
        next(stream)
        assert change(up, "delete", f"{KIND}/live").stdout == f"{KIND}/live deleted\n"
        assert list(stream)[-1].usage.completion_tokens == 200
        assert followed.read().decode().startswith(logged)
    with pytest.raises(openai.NotFoundError):
        complete(up, "live")
    up.wait_until(lambda: not up.descendants() and not status(up)["gpus"][0]["bookings"])
    assert "live: deleted" in up.log.read_text()
    assert status(up)["gpus"][0]["holder"] is None


def test_it_outlives_a_model_that_cannot_be_served_and_finds_models_by_namespace(up, tmp_path):
    file = write(tmp_path, *(manifest("claim", team, model="pvc://claim/model") for team in ("red", "blue")))
    assert change(up, "apply", "-f", file).stdout.splitlines()[1] == f"{KIND}/claim created in namespace blue"
    up.wait_until(lambda: overview(up, "claim")["reason"] == "Unsupported")
    for command in ("delete", "logs"):
        refused = change(up, command, "claim")
        assert refused.exit_code == 1
        assert "model claim is not found; there are: blue/claim, red/claim" in refused.stderr
    assert change(up, "logs", "claim", "-n", "red").exit_code == 0
    assert change(up, "delete", "red/claim", "-n", "blue").exit_code == 1
    assert change(up, "delete", "hsmd", "red/claim").exit_code == 0
    partly = change(up, "delete", "-f", file)
    assert (partly.exit_code, partly.stdout) == (1, f"{KIND}/claim deleted in namespace blue\n")
    assert change(up, "delete", "-f", file, "--ignore-not-found").exit_code == 0


def test_models_start_in_turn_and_the_one_with_a_request_goes_first(up, tmp_path):
    def reasons():
        return [overview(up, name)["reason"] for name in "abc"]

    process = psutil.Process(up.process.pid)
    cores = process.cpu_affinity()
    process.cpu_affinity(cores[:1])
    try:
        apply(up, *(manifest(name, model=str(tmp_path / name)) for name in "abc"))
        up.wait_until(lambda: reasons() == ["Sizing", "Starting", "Starting"])
        with pytest.raises(openai.InternalServerError, match=f"{tmp_path}/c"):
            complete(up, "c")
        assert reasons()[1] in ("Starting", "Sizing")
    finally:
        change(up, "delete", *"abc")
        process.cpu_affinity(cores)


def test_nothing_is_applied_of_a_file_with_a_fault(up):
    models = [manifest("sound", replicas=0), manifest("faulty", replica=2)]
    refused = apply(up, *models)
    assert (refused.exit_code, "did you mean spec.replicas?" in refused.stderr) == (1, True)
    for body, cause in [(json.dumps({"kind": "List", "items": models}), "unknown field"), ("[", "not JSON")]:
        code, text = send(up, "PATCH", "/modeldeployments", body)
        assert (code, cause in text) == (400, True)
    assert overview(up, "sound") is None


@pytest.mark.parametrize(
    "headers",
    [{"Origin": "https://page.example"}, {"Origin": "null"}, {"Host": "page.example:8080"}],
    ids=["an allowed origin", "a sandboxed page", "a name that was rebound to this machine"],
)
def test_a_web_page_can_neither_change_models_nor_read_logs(up, headers):
    apply(up, manifest("kept", replicas=0))
    requests = [
        ("PATCH", "/modeldeployments", json.dumps(manifest("added", replicas=0))),
        ("DELETE", "/modeldeployments?name=kept"),
        ("GET", "/logs?name=kept"),
    ]
    assert [send(up, *request, **headers)[0] for request in requests] == [403] * 3
    assert [each["name"] for each in status(up)["models"] if each["name"] in ("kept", "added")] == ["kept"]
    assert send(up, *requests[1], Host="localhost:8080")[0] == 200


def test_a_page_on_a_rebound_name_cannot_cordon(up):
    page = {"Host": "page.example:8080", "Origin": "http://page.example:8080"}
    assert send(up, "PATCH", "/gpus/cpu-0", '{"unschedulable": true}', **page)[0] == 403
    assert not status(up)["gpus"][0]["cordoned"]


@pytest.mark.long
def test_a_model_whose_change_is_stuck_moves_off_a_cordoned_gpu_as_it_worked(tmp_path):
    tiny = str(write_tiny_model(tmp_path / "tiny"))
    file = write(tmp_path, manifest("m", model=tiny))
    with serving(tmp_path, "hotseat", "up", "-f", file, "--device=cpu:64Mi", "--device=cpu:64Mi") as up:
        up.wait_until(lambda: "Ready: m." in up.log.read_text())
        expected, old = complete(up, "m"), fronts(up, "m")
        apply(up, manifest("m", model=tiny, args=["--nope"], servedNames=["renamed"]))
        up.wait_until(lambda: overview(up, "m")["rollout"] == "Stuck")
        assert change(up, "cordon", *overview(up, "m")["replicas"][0]["gpus"]).exit_code == 0
        up.wait_until(lambda: not set(old) & set(fronts(up, "m")))
        assert (complete(up, "renamed"), overview(up, "m")["reason"]) == (expected, "InvalidArguments")


@pytest.mark.long
def test_a_change_rolls_out_under_load_and_leaves_the_other_model_alone(tmp_path):
    tiny = write_tiny_model(tmp_path / "Tiny_1.0")
    file = write(tmp_path, manifest("changed", model=str(tiny)))
    with serving(tmp_path, "hotseat", "up", tiny, "-f", file, "--device=cpu:64Mi") as up:
        up.wait_until(lambda: "Ready: changed, tiny-1-0." in up.log.read_text())
        expected, old, other = complete(up, str(tiny)), fronts(up, "changed"), fronts(up, tiny)
        follower, done = following(up, "changed"), threading.Event()

        def ask_on():
            return {complete(up, "changed") for _ in iter(lambda: done.wait(0.1), True)}

        with ThreadPoolExecutor(1) as pool:
            answers = pool.submit(ask_on)
            try:
                apply(up, manifest("changed", model=str(tiny), maxModelLen=64))
                up.wait_until(lambda: not set(old) & set(fronts(up, "changed")))
            finally:
                done.set()
        assert (answers.result(), overview(up, "changed")["maxModelLen"]) == ({expected}, 64)
        assert fronts(up, tiny) == other
        assert change(up, "delete", tiny).stdout == f"{KIND}/tiny-1-0 deleted\n"

        up.process.terminate()
        assert up.process.wait(30) == 0, "a log that is followed must not hold up the end"
        assert "[default/changed-1] " in follower.communicate(timeout=30)[0]
        assert follower.returncode == 0
