"""A chat with images outlives its worker and its replica."""

import pytest
import yaml

from tests.engine.front.media.pictures import part_of, text, user
from tests.engine.vision_models import picture, save_vision
from tests.operator.gateway.relay.test_failover import PACE, busy_front, replicas
from tests.operator.resources import manifest
from tests.processes import serving, workers_of


def answer(up, seed, harms=()):
    """Returns the tokens' texts and the usage. `harms` maps a chunk's number to a fault to inject there."""
    messages = [
        user(part_of(picture(seed=seed)), text("One.")),
        {"role": "assistant", "content": "Yes."},
        user(text("Two."), part_of(picture(24, 64))),
    ]
    settings = {"max_tokens": 60, "temperature": 0, "logprobs": True, "extra_body": {"ignore_eos": True}}
    stream = up.api.chat.completions.create(
        model="m", messages=messages, stream=True, stream_options={"include_usage": True}, **settings
    )
    tokens = []
    for number, chunk in enumerate(stream):
        dict(harms).get(number, lambda: None)()
        tokens += [
            each.token for choice in chunk.choices if choice.logprobs for each in choice.logprobs.content
        ]
    return tokens, chunk.usage.prompt_tokens, chunk.usage.completion_tokens


@pytest.mark.long
def test_a_stream_with_images_goes_on_after_a_crash_and_on_another_replica(tmp_path, saboteur):
    save_vision("qwen3-vl moe", tmp_path / "model")
    model = manifest(model=str(tmp_path / "model"), replicas=2, args=["--step-timeout=120"])
    (tmp_path / "m.yaml").write_text(yaml.safe_dump(model))
    arguments = ["up", "-f", tmp_path / "m.yaml", "--device=cpu:64Mi", "--device=cpu:64Mi"]
    with serving(tmp_path, "hotseat", *arguments, **saboteur.environment) as up:
        up.wait_until(lambda: [each["state"] for each in replicas(up) if each.get("url")] == ["Awake"] * 2)
        expected, other = answer(up, 1), answer(up, 2)
        assert (expected[0] != other[0], expected[1:]) == (True, other[1:])
        saboteur.plan(PACE)
        fronts = []

        def kill_worker():
            fronts.append(busy_front(up))
            workers_of(fronts[0].pid)[0].kill()

        assert answer(up, 1, {3: kill_worker, 20: lambda: fronts[0].kill()}) == expected
        assert not fronts[0].is_running()
