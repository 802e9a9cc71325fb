from hotseat_operator.control.admission import Admission
from hotseat_operator.policy.lifecycle.caps import Caps
from tests.operator.resources import model

CAPS = Caps.model_validate(
    {"maxPriority": 5, "maxAlwaysAwake": 3, "namespaces": {"prod": {"maxPriority": 50}}}
)


def awake(name, replicas):
    return model(name, replicas=replicas, sharing={"alwaysAwake": True})


def test_a_priority_counts_as_its_namespaces_cap():
    admission = Admission(CAPS)
    for namespace, counted in {"default": 5, "prod": 20}.items():
        admission.put(model(namespace=namespace, sharing={"priority": 20}), "")
        assert admission.models[f"{namespace}/m"].spec.sharing.priority == counted
    assert list(admission.cuts) == ["default/m"]
    assert CAPS.of("prod").max_always_awake == 3


def test_the_oldest_models_that_fit_under_the_cap_stay_awake_in_whatever_order_they_are_heard_of():
    def staying():
        return sorted(
            each.metadata.name for each in admission.models.values() if each.spec.sharing.always_awake
        )

    admission = Admission(CAPS)
    for name, replicas, created in [("d", 1, "4"), ("b", 2, "2"), ("c", 1, "3"), ("a", 2, "1")]:
        admission.put(awake(name, replicas), created)
    assert staying() == ["a", "c"]
    assert "may have 3" in admission.cuts["default/b"].message
    assert admission.remove("default/a") == {"default/b"}
    assert admission.put(model("c"), "3") == {"default/d"}
    assert (staying(), admission.cuts) == (["b", "d"], {})
