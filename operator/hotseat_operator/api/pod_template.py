"""Checks a `podTemplate`, and merges it as a strategic merge would, without directives."""

from typing import Any

from hotseat_operator.api.forbidden_fields import forbidden_fields

# Items of these lists are matched by the given key. Other lists of objects are joined, and lists of plain
# values are replaced.
_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "imagePullSecrets": "name",
    "volumeMounts": "mountPath",
    "ports": "containerPort",
}
# An item of these lists is replaced whole, because it takes one of several forms that must not be mixed.
_WHOLE_ITEMS = {"env", "volumes"}
# The user chooses the keys of these mappings, so a key there is never taken for a field.
_FREE_MAPPINGS = {"labels", "annotations", "nodeSelector", "limits", "requests"}
_MAPPINGS = {"metadata", "spec", "resources", "securityContext", "affinity", "nodeAffinity"}
_MAPPINGS |= {"hostPath", "capabilities", *_FREE_MAPPINGS}
_REPLACED = {"nodeSelectorTerms"}


def template_fault(template: dict[str, Any], cdi_prefix: str = "") -> str | None:
    return _misshapen(template) or next(forbidden_fields(template, cdi_prefix), None)


def _misshapen(template: Any, path: str = "spec.podTemplate") -> str | None:
    """Finds a list where a mapping belongs, or the reverse. Merged, it would replace the operator's part."""
    field = path.rpartition(".")[2]
    if field in _KEYS or field == "tolerations":
        if not isinstance(template, list) or not all(isinstance(item, dict) for item in template):
            return f"{path} must be a list of mappings, each beginning with -"
        children = [(f"{path}[{index}]", item) for index, item in enumerate(template)]
    elif not isinstance(template, dict):
        return f"{path} must be a mapping" if field in _MAPPINGS else None
    else:
        children = [
            (f"{path}.{name}", value)
            for name, value in template.items()
            if name in {*_KEYS, *_MAPPINGS, "tolerations"} and field not in _FREE_MAPPINGS
        ]
    faults = (_misshapen(child, where) for where, child in children if child is not None)
    return next(filter(None, faults), None)


def merged(base: Any, over: Any, field: str = "") -> Any:
    """Merges `over` into `base`. A value in `over` wins, and a null there removes the field."""
    if isinstance(base, dict) and isinstance(over, dict):
        both = base | {name: merged(base.get(name), value, name) for name, value in over.items()}
        return {name: value for name, value in both.items() if value is not None}
    lists_of_objects = (
        isinstance(base, list) and isinstance(over, list) and all(isinstance(i, dict) for i in base + over)
    )
    if not lists_of_objects or field in _REPLACED:
        return over
    if field not in _KEYS:
        return base + [item for item in over if item not in base]
    items = {str(item.get(_KEYS[field])): item for item in base}
    for item in over:
        key = str(item.get(_KEYS[field]))
        items[key] = item if field in _WHOLE_ITEMS else merged(items.get(key), item)
    return list(items.values())
