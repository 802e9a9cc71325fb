"""`hotseat up`, as a user runs it."""

import functools
import json
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.models import write_tiny_model
from tests.operator.commands import hotseat
from tests.operator.local.machines import states, status, write
from tests.operator.resources import manifest
from tests.processes import ROOT, anonymous_memory, free_port, gone, run, serving, wait_for
from tests.standins.hub import hub

MiB = 2**20


def test_two_real_models_that_do_not_fit_together_take_turns(tmp_path):
    example, names = ROOT / "examples" / "two-models.yaml", ["smol-135m", "smol-360m"]
    with serving(tmp_path, "hotseat", "up", "-f", example, "--device", "cpu:900Mi") as up:
        curl = up.wait_until(
            lambda: next((line for line in up.log.read_text().splitlines() if "curl " in line), None)
        )
        assert (
            "choices" in subprocess.run(curl, shell=True, capture_output=True, text=True, check=True).stdout
        )
        assert [model.id for model in up.api.models.list()] == names

        def ask(name):
            messages = [{"role": "user", "content": "What is the capital of France?"}]
            answer = up.api.chat.completions.create(
                model=name, messages=messages, temperature=0, max_tokens=12
            )
            return answer.choices[0].message.content

        ask(names[1])
        texts, turns, memory = {name: set() for name in names}, status(up)["gpus"][0]["transitions"], []
        workers = up.workers
        for name in names * 3:
            texts[name].add(ask(name))
            assert states(up) == {each: ["Awake" if each == name else "Asleep"] for each in names}
            memory.append([anonymous_memory(worker) for worker in workers])
        assert all(len(found) == 1 and "Paris" in found.pop() for found in texts.values())
        assert all(abs(one - other) > 100 * MiB for one, other in zip(*memory[-2:], strict=True))

        shown = run("hotseat", "status", "-o", "json", "--url", up.url)
        (gpu,), models = json.loads(shown.stdout).values()
        assert up.url in shown.stderr
        assert (gpu["name"], gpu["capacityBytes"], gpu["cordoned"]) == ("cpu-0", 900 * MiB, False)
        assert (gpu["holder"], gpu["transitions"]) == ("default/smol-360m-0", turns + 6)
        assert sum(model["replicas"][0]["grantBytes"] for model in models) <= 900 * MiB
        assert ["smol-135m", "yes", "Asleep", "cpu-0"] in [
            line.split()[:4] for line in hotseat("status", "--url", up.url).stdout.splitlines()
        ]

        children = up.descendants()
        up.process.send_signal(signal.SIGINT)
        assert up.process.wait(30) == 0
        assert len(children) == 6, "two fronts, each with its spawner and its worker"
        assert gone(children)
        assert sorted(file.name for file in (tmp_path / "state").iterdir()) == ["format", "store"]


class TestTinyModels:
    """`a` and `b` do not fit together. `b` comes from a hub, and the others cannot be served."""

    @pytest.fixture(scope="class")
    @staticmethod
    def up(tmp_path_factory):
        folder = tmp_path_factory.mktemp("up")
        quick = {"sharing": {"maxWait": "200ms"}}
        manifests = [
            manifest(
                "a",
                model=str(write_tiny_model(folder / "a", inner=16384)),
                servedNames=["alias", "twin"],
                **quick,
            ),
            manifest("b", "team", model="org/open", servedNames=["b", "twin"], **quick),
            manifest("gated", model="org/gated"),
            manifest("large", model=str(write_tiny_model(folder / "large", inner=65536))),
            manifest("claim", model="pvc://claim/model"),
        ]
        arguments = ["up", "-f", write(folder, *manifests), "--device=cpu:20Mi"]
        with (
            hub(write_tiny_model(folder / "b", inner=16384, seed=1, shards=2)) as (endpoint, _),
            serving(
                folder, "hotseat", *arguments, HF_ENDPOINT=endpoint, HF_HUB_CACHE=str(folder / "cache")
            ) as up,
        ):
            up.wait_until(lambda: up.http("/health")[0] == 200)
            yield up

    @staticmethod
    def complete(up, model, max_tokens=8):
        settings = {"temperature": 1, "seed": 1, "max_tokens": max_tokens, "extra_body": {"ignore_eos": True}}
        return "".join(
            chunk.choices[0].text
            for chunk in up.api.completions.create(model=model, prompt="a", stream=True, **settings)
        )

    def test_the_first_requests_are_held_while_the_models_start(self, up):
        with ThreadPoolExecutor(6) as pool:
            assert len(set(pool.map(lambda name: self.complete(up, name), "ababab"))) == 2
        up.wait_until(lambda: "Ready: a, team/b." in up.log.read_text())

    @pytest.mark.parametrize(
        ("name", "words"),
        [("gated", "is gated"), ("large", "the largest has 20Mi"), ("claim", "needs a cluster")],
    )
    def test_a_model_that_cannot_be_served_says_why_everywhere(self, up, name, words):
        with pytest.raises(openai.InternalServerError, match=words) as refusal:
            self.complete(up, name)
        assert (refusal.value.status_code, refusal.value.response.headers["Retry-After"]) == (503, "5")
        assert [words in model["message"] for model in status(up)["models"] if model["name"] == name] == [
            True
        ]
        up.wait_until(lambda: words in up.log.read_text())

    def test_the_gateway_routes_by_any_name_that_is_unique(self, up):
        assert self.complete(up, "a") == self.complete(up, "alias") == self.complete(up, "default/twin")
        assert self.complete(up, "b") == self.complete(up, "team/b") != self.complete(up, "a")
        with pytest.raises(openai.NotFoundError, match="ambiguous; use one of: default/a, team/b"):
            self.complete(up, "twin")
        with pytest.raises(openai.NotFoundError, match="known models: alias, claim, gated, large, b"):
            self.complete(up, "c")
        assert up.metric("hotseat_gateway_requests_total") >= 8

    @pytest.mark.parametrize(
        ("path", "body", "code"),
        [
            ("/v1/completions", b"[", 400),
            ("/v1/completions", {"prompt": "a"}, 400),
            ("/v1/completions", {"model": "a", "prompt": "a", "top_p": 7}, 400),
            ("/v1/completions", {"model": "a", "prompt": "a" * 33 * MiB}, 413),
            ("/v1/embeddings", {"model": "a", "input": "a"}, 400),
            ("/v1/nothing", {"model": "a"}, 404),
        ],
        ids=["not JSON", "no model", "refused by the engine", "too large", "another task", "no such route"],
    )
    def test_a_bad_request_is_refused_in_openais_shape(self, up, path, body, code):
        answer = up.http(path, body)
        assert (answer[0], set(json.loads(answer[1])["error"])) == (
            code,
            {"message", "type", "param", "code"},
        )

    def test_busy_models_pause_for_each_other_and_lose_no_token(self, up):
        """The faster the machine, the longer the answers that outlast a few turns."""
        for length in (250, 1000, 4000):
            complete = functools.partial(self.complete, up, max_tokens=length)
            alone, before = list(map(complete, "ab")), status(up)["gpus"][0]["transitions"]
            with ThreadPoolExecutor(2) as pool:
                assert list(pool.map(complete, "ab")) == alone
            if (turns := status(up)["gpus"][0]["transitions"] - before) >= 3:
                break
        assert turns >= 3

    def test_an_engine_that_dies_is_started_again_and_says_so_if_its_folder_has_changed(self, up):
        expected = self.complete(up, "a")
        with (up.log.parent / "a" / "config.json").open("a") as config:
            config.write("\n")
        (front,) = up.descendants("--served-model-name=alias")
        front.kill()
        assert self.complete(up, "b")
        assert self.complete(up, "a") == expected
        words = "has changed since this replica first loaded it (config.json)"
        up.wait_until(lambda: words in up.log.read_text() and words in up.http("/status")[1])

    def test_even_sigkill_leaves_no_process(self, up):
        children = up.descendants()
        up.process.kill()
        assert len(children) >= 4
        wait_for(lambda: gone(children), 20)


def test_up_refuses_to_start_and_says_why(tmp_path):
    file = write(tmp_path, manifest(model=str(tmp_path / "absent")))
    flags = [f"--port={free_port()}", f"--state-dir={tmp_path / 'state'}"]
    for device, words in [("tpu", "--device tpu is not cuda:N"), ("cpu:1Gi", "no model can be served")]:
        result = run("hotseat", "up", "-f", file, f"--device={device}", *flags)
        assert (result.returncode, words in result.stderr, "Traceback" in result.stderr) == (1, True, False)


def test_a_port_in_use_and_a_missing_server_are_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        flags = [f"--port={port}", f"--state-dir={tmp_path / 'state'}", "--device=cpu:1Gi"]
        assert (
            f"cannot listen on 127.0.0.1 port {port}"
            in run("hotseat", "up", "-f", write(tmp_path, manifest()), *flags).stderr
        )
    assert (
        f"no `hotseat up` answers at http://127.0.0.1:{port}"
        in hotseat("status", f"--url=127.0.0.1:{port}").stderr
    )
