# As the GPU Operator makes them with CDI on. With CDI off there is only the first, and with its NRI plug-in none.
apiVersion: v1
kind: List
items:
  - {apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: nvidia}, handler: nvidia}
  - {apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: nvidia-cdi}, handler: nvidia-cdi}
  - {apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: nvidia-legacy}, handler: nvidia-legacy}
