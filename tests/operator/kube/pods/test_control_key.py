"""The control key through a deletion, a rotation and a change of leader."""

import asyncio
import base64

import pytest

from hotseat_engine.contract import DIGEST_VARIABLE, token_digest
from hotseat_operator.kube.objects.cluster_state import ClusterState
from hotseat_operator.kube.pods import control_key
from hotseat_operator.kube.pods.control_key import KEYRING, SECRET, ControlKeys
from hotseat_operator.kube.runtime.client import EVENTS, PODS, SECRETS, ApiError
from tests.operator.kube.pods.test_builders import SETTINGS, environment, pod
from tests.operator.kube.programs import test_operator as whole
from tests.operator.kube.programs.test_operator import OWNER, ApiServer, reasons, until

api = whole.api
OTHER = b"another key, which is long enough\n"
GIVEN = SETTINGS.model_copy(update={"control_key_secret": "mine"})


@pytest.fixture(autouse=True)
def often(monkeypatch):
    monkeypatch.setattr(control_key, "_CHECK_SECONDS", 0.01)


def stored(api, name):
    found = [each["data"] for each in api.all(SECRETS) if each["metadata"]["name"] == name]
    return {entry: base64.b64decode(value) for data in found for entry, value in data.items()}


async def put(api, name, **entries):
    data = {entry: base64.b64encode(value).decode() for entry, value in entries.items()}
    await api.apply(SECRETS, {"metadata": {"namespace": "hotseat", "name": name}, "data": data}, "user")


async def delete(api, *names):
    for name in names:
        await api.delete(SECRETS, {"metadata": {"namespace": "hotseat", "name": name}})


def opens(keys, engine):
    return token_digest(keys.ring.token_for(engine)) == environment(engine)[DIGEST_VARIABLE]


async def test_deleted_secrets_return_as_they_were_and_no_engine_is_replaced(api):
    before = stored(api, SECRET), stored(api, KEYRING), api.all(PODS, "engine")
    await delete(api, SECRET, KEYRING)
    await until(lambda: stored(api, KEYRING))
    assert (stored(api, SECRET), stored(api, KEYRING), api.all(PODS, "engine")) == before


@pytest.mark.parametrize("lost", [SECRET, KEYRING])
async def test_a_new_leader_needs_only_one_of_the_secrets(lost):
    api = ApiServer([])
    first = await ControlKeys.load(api, SETTINGS, OWNER)
    await delete(api, lost)
    assert (await ControlKeys.load(api, SETTINGS, OWNER)).ring == first.ring
    assert stored(api, SECRET)["key"] == stored(api, KEYRING)["current"] == first.ring.current


async def test_a_rotation_begins_an_upgrade(api):
    await put(api, SECRET, key=OTHER)
    await until(lambda: api.all(PODS, "sizing") and "ControlKeyRotated" in reasons(api))


async def test_an_earlier_key_opens_its_engine_for_any_leader_until_that_has_left(monkeypatch):
    monkeypatch.setattr(control_key, "_SETTLE_SECONDS", 0)
    state = ClusterState(SETTINGS)
    api, rotated = ApiServer(state.caches), asyncio.Event()
    await put(api, SECRET, key=b"key")
    keys, old = await ControlKeys.load(api, SETTINGS, OWNER), await api.create(PODS, pod())
    keeping = asyncio.create_task(keys.keep(state, rotated.set))
    await put(api, SECRET, key=OTHER)
    await rotated.wait()
    await asyncio.sleep(0.05)
    successor = await ControlKeys.load(api, SETTINGS, OWNER)
    assert successor.ring.current == OTHER and opens(keys, old) and opens(successor, old)
    await api.delete(PODS, old)
    await until(lambda: b"key" not in stored(api, KEYRING).values())
    keeping.cancel()


async def test_a_leader_that_finds_no_key_ends_the_engines_that_it_cannot_reach(api):
    state = ClusterState(SETTINGS)
    state.pods.put(*api.all(PODS, "engine"))
    await (await ControlKeys.load(api, SETTINGS, OWNER)).end_locked_out(state)
    assert "ControlKeyLost" not in reasons(api)
    await delete(api, SECRET, KEYRING)
    await (await ControlKeys.load(api, SETTINGS, OWNER)).end_locked_out(state)
    assert "ControlKeyLost" in reasons(api) and not api.all(PODS, "engine")


async def test_a_users_secret_takes_over_from_a_released_key_and_is_never_written():
    api = ApiServer([])
    await put(api, SECRET, key=b"as the release drew it")
    keys = await ControlKeys.load(api, GIVEN, OWNER)
    await keys.check()
    await put(api, "mine", Key=OTHER)
    await keys.check()
    assert (keys.ring.current, stored(api, "mine")) == (b"as the release drew it", {"Key": OTHER})
    missing, misnamed = (event["message"] for event in api.all(EVENTS))
    assert "is missing" in missing and "no entry named key" in misnamed
    await put(api, "mine", key=OTHER)
    await keys.check()
    assert (keys.ring.current, keys.ring.earlier) == (OTHER, {b"as the release drew it"})


async def test_an_operator_that_may_not_write_the_secrets_still_leads(caplog):
    async def refuse(*_):
        raise ApiError(403, "exceeded quota: secrets")

    api = ApiServer([])
    api.apply = refuse
    assert len((await ControlKeys.load(api, SETTINGS, OWNER)).ring.current) == 32
    assert "exceeded quota" in caplog.text
