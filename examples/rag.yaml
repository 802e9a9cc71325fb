# An embedder, a reranker and a chat model on one device. Each one's task follows from its checkpoint.
# A 900Mi device holds the chat model and little else, so they take turns. `examples/rag.py` calls all three.
apiVersion: hotseat.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: embedder
spec:
  model: hf://sentence-transformers/all-MiniLM-L6-v2
---
apiVersion: hotseat.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: reranker
spec:
  model: hf://cross-encoder/ms-marco-MiniLM-L6-v2
---
apiVersion: hotseat.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: chat
spec:
  model: hf://HuggingFaceTB/SmolLM2-360M-Instruct
  maxModelLen: 2048
