"""Specs that both `hotseat validate` and the API server must take, and must refuse."""

GOOD = [
    {},
    {"model": "hf://ibm-granite/granite-4.0-350m", "revision": "v1", "hfTokenSecretRef": {"name": "hf"}},
    {"model": "pvc://claim/a/b"},
    {"model": "pvc://claim"},
    {"model": "file:///models/a b"},
    {"model": "/models/a", "replicas": 0, "maxModelLen": None},
    {"name": "llama-3.1", "serviceName": "llama", "servedNames": ["meta/Llama-3.1:8b"]},
    {"gpu": {"minMemory": "1.5Gi", "maxMemory": 2147483648, "selector": {"matchLabels": {"a": "b"}}}},
    {
        "sharing": {
            "maxWait": "1h30m",
            "timeout": "500ms",
            "priority": -3,
            "sleepLevel": 2,
            "stopAfter": "1.5h",
        }
    },
    {"args": ["--max-num-seqs=64", "--api-key=$(KEY)"], "podTemplate": {"spec": {"priorityClassName": "x"}}},
    {"quantization": "fp8", "adapters": [{"name": "org/SQL:v1", "model": "pvc://claim/a", "revision": "v1"}]},
    {"adapters": [{"name": "a", "model": "org/a"}, {"name": "b", "model": "org/a"}]},
    {"model": "s3://bucket/a/b c/", "sourceSecretRef": {"name": "storage"}},
    {"model": "gs://my_bucket.example", "adapters": [{"name": "a", "model": "az://container/a"}]},
    {"autoscaling": {}},
    {"autoscaling": {"minReplicas": 0}, "serviceRouting": "direct"},
    {"autoscaling": {"minReplicas": 2, "maxReplicas": 2, "targetRequests": 4, "scaleDownAfter": "30s"}},
]

# Each with the field that the error must name.
BAD = [
    ({"model": None}, "model"),
    ({"model": ""}, "model"),
    ({"model": "ftp://host/model"}, "model"),
    ({"model": "s3:///model"}, "model"),
    ({"sourceSecretRef": {}}, "sourceSecretRef.name"),
    ({"serviceRouting": "Gateway"}, "serviceRouting"),
    ({"autoscaling": {"minReplicas": 3, "maxReplicas": 2}}, "maxReplicas"),
    ({"autoscaling": {"minReplicas": 0, "maxReplicas": 0}}, "maxReplicas"),
    ({"autoscaling": {"targetRequests": 0}}, "targetRequests"),
    ({"autoscaling": {"scaleDownAfter": 600}}, "scaleDownAfter"),
    ({"model": "org/name/extra"}, "model"),
    ({"maxModelLength": 5}, "maxModelLength"),
    ({"maxModelLen": 0}, "maxModelLen"),
    ({"maxModelLen": "2048"}, "maxModelLen"),
    ({"dtype": "int8"}, "dtype"),
    ({"replicas": -1}, "replicas"),
    ({"name": "llama-3.1"}, "serviceName"),
    ({"name": "8b"}, "serviceName"),
    ({"serviceName": "Coder"}, "serviceName"),
    ({"servedNames": []}, "servedNames"),
    ({"gpu": {"count": 0}}, "count"),
    ({"gpu": {"minMemory": "20GB"}}, "minMemory"),
    ({"gpu": {"maxMemory": -5}}, "maxMemory"),
    ({"gpu": {"minMemory": "2Gi", "maxMemory": "1Gi"}}, "maxMemory"),
    ({"sharing": {"maxWait": 5}}, "maxWait"),
    ({"sharing": {"maxWait": "5 seconds"}}, "maxWait"),
    ({"sharing": {"maxWait": "0s"}}, "maxWait"),
    ({"sharing": {"sleepLevel": 3}}, "sleepLevel"),
    ({"sharing": {"sleepLevel": True}}, "sleepLevel"),
    ({"sharing": {"alwaysAwake": True, "stopAfter": "1h"}}, "stopAfter"),
    ({"args": ["--max_model_len=5"]}, "maxModelLen"),
    ({"args": ["--device", "cuda:1"]}, "--device"),
    ({"args": ["--$(FLAG)=cuda:1"]}, "args"),
    ({"quantization": "awq"}, "quantization"),
    ({"adapters": [{"name": "a"}]}, "adapters[0].model"),
    ({"adapters": [{"name": "a b", "model": "org/a"}]}, "adapters[0].name"),
    ({"adapters": [{"name": "a", "model": "./a"}]}, "adapters[0].model"),
    ({"adapters": [{"name": "a", "model": "org/a"}, {"name": "a", "model": "org/b"}]}, "adapters"),
    ({"adapters": [{"name": "m", "model": "org/a"}]}, "adapters"),
    ({"servedNames": ["a"], "adapters": [{"name": "a", "model": "org/a"}]}, "adapters"),
]

_ONE = """apiVersion: hotseat.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: a
spec:
  model: org/name
"""
_TWO = _ONE.replace("name: a", "name: b")
_OTHER = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: c}\n"
_LIST = "apiVersion: v1\nkind: List\nitems:\n- " + _ONE.replace("\n", "\n  ")

# Whole files, each with whether it is good.
FORMS = {
    "several documents": (f"{_ONE}---\n{_TWO}".encode(), True),
    "empty documents": (f"---\n# none\n---\n{_ONE}---\n\n---\n".encode(), True),
    "a List": (_LIST.encode(), True),
    "CRLF": (f"{_ONE}---\n{_TWO}".replace("\n", "\r\n").encode(), True),
    "a BOM": (f"{_ONE}---\n{_TWO}".encode("utf-8-sig"), True),
    "UTF-16": (_ONE.encode("utf-16"), True),
    "other kinds": (f"{_OTHER}---\n{_ONE}".encode(), True),
    "a status from kubectl get": (f"{_ONE}status: {{state: Awake}}\n".encode(), True),
    "a null": (f"{_ONE}  sharing:\n".encode(), True),
    "an anchor": (f"{_ONE}  sharing: {{maxWait: &t 1m, timeout: *t}}\n".encode(), True),
    "yes for true": (f"{_ONE}  sharing: {{alwaysAwake: yes}}\n".encode(), True),
    "a whole number with a point": (f"{_ONE}  replicas: 2.0\n".encode(), True),
    "a key set twice": (f"{_ONE}  model: org/other\n".encode(), True),
    "nothing": (b"# none\n", False),
    "a misspelt field": (f"{_ONE}  replica: 2\n".encode(), False),
    "a misspelt field in a List": (_LIST.replace("model:", "modle:").encode(), False),
    "a misspelt field of the metadata": (
        _ONE.replace("  name: a", "  name: a\n  lables: {}").encode(),
        False,
    ),
    "a misspelt kind": (_ONE.replace("ModelDeployment", "Modeldeployment").encode(), False),
    "a wrong version": (_ONE.replace("v1alpha1", "v1").encode(), False),
    "a label that is a number": (_ONE.replace("  name: a", "  name: a\n  labels: {v: 1}").encode(), False),
    "a label with a space": (_ONE.replace("  name: a", "  name: a\n  labels: {v: a b}").encode(), False),
    "a tab": (_ONE.replace("  model", "\tmodel").encode(), False),
}
