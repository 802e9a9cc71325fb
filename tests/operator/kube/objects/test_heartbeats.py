from hotseat_operator.kube.objects.heartbeats import Heartbeats, heartbeat


def test_a_new_operator_takes_a_silent_agent_for_alive_only_when_its_lease_changes():
    heartbeats, lease = Heartbeats(timeout=3600), heartbeat("hotseat", "n", None, [])
    heartbeats.hear(lease)
    assert heartbeats.silence("n", was_silent=False) is None
    assert "silent" in heartbeats.silence("n", was_silent=True)
    assert [heartbeats.hear(lease), heartbeats.hear(lease)] == [True, False]
    assert heartbeats.silence("n", was_silent=True) is None
