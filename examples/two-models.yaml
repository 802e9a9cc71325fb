# On a 900Mi device these two do not fit together, so they take turns.
apiVersion: hotseat.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: smol-135m
spec:
  model: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: bfloat16
  maxModelLen: 2048
---
apiVersion: hotseat.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: smol-360m
spec:
  model: hf://HuggingFaceTB/SmolLM2-360M-Instruct
  dtype: bfloat16
  maxModelLen: 2048
