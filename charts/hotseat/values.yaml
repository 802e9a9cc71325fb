# Each value's comment is its line in docs/reference/fields.md, which `make generate` writes.

crds:
  # Turn off to apply crds/ yourself. An uninstall leaves the CRDs, and so your resources, in place.
  enabled: true

images:
  # Your registry's copy of the image from operator/Containerfile.
  operator: localhost/hotseat-operator:0.1.0
  # And of the one from engine/Containerfile.
  engine: localhost/hotseat-engine:0.1.0
  # For both.
  pullPolicy: IfNotPresent
  # Like [{name: registry}]. Engine Pods look for these Secrets in their model's namespace.
  pullSecrets: []

pool:
  # The nodes whose GPUs Hotseat takes. Empty: all nodes.
  nodeSelector: {}
  # How many of each node's GPUs. null: all.
  gpusPerNode: null
  # For a cluster without GPUs: each selected node offers CPU devices of these sizes instead, like [900Mi].
  cpuDevices: []
  # For agent, reservation, probe, sizing and engine Pods.
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

gpu:
  # How a Pod that requests no GPU is given one by its UUID. auto: a probe Pod tries the other three on each node.
  # runtimeClass: the UUID in NVIDIA_VISIBLE_DEVICES (CDI off). runtimeClassCdi: its CDI name there (CDI on).
  # cdi: its CDI name in an annotation (the NRI plug-in).
  injection: auto
  # The class of NVIDIA's runtime. Under auto it is used if it exists. Empty where that runtime is the default one.
  runtimeClassName: nvidia
  cdi:
    # The annotation's name is this and the container's name.
    annotationPrefix: nvidia.cdi.k8s.io/container.
    # The CDI kind whose device `all` the agent asks for.
    kind: management.nvidia.com/gpu
    # The CDI kind that has a device for each UUID, for engines.
    # Empty: k8s.device-plugin.nvidia.com/gpu, or `kind` if you have changed that.
    deviceKind: ""

# The namespaces whose ModelDeployments are run. They must exist. Empty: all.
watchNamespaces: []

caps:
  # A higher sharing.priority counts as this. null: no cap.
  maxPriority: null
  # How many alwaysAwake replicas a namespace may have, each counted once for each of its GPUs. null: no cap.
  maxAlwaysAwake: null
  # Other caps for some namespaces, like {prod: {maxPriority: 100, maxAlwaysAwake: 4}}.
  namespaces: {}

hub:
  # A mirror of the Hugging Face hub, like https://hub.example.com.
  endpoint: ""
  # A proxy for engines' downloads, like http://proxy.example.com:3128.
  proxy: ""
  # Hosts that are reached without it, with commas between.
  noProxy: ""

modelCache:
  # Keeps downloads in a claim named hotseat-model-cache, one in each namespace. One that exists is used as it is.
  enabled: false
  # Of a claim that the operator makes.
  size: 200Gi
  # null: the cluster's default.
  storageClassName: null
  # ReadWriteOnce ties a namespace's models to one node.
  accessMode: ReadWriteMany
  # Lets engines write to the volume. null on OpenShift, which chooses one itself.
  fsGroup: 65532

networkPolicies:
  # Only the operator reaches an engine's control port, and only the gateway and its own namespace its API.
  enabled: false
  # More NetworkPolicy peers that may call engines' API.
  engineClients: []
  # The peers that may read metrics, like [{namespaceSelector: {matchLabels: {name: monitoring}}}].
  scrapers: []

# How GPUs are judged. docs/reference/gpu-health.md explains each.
health:
  probeInterval: 5s
  probeTimeout: 20s
  confirmations: 3
  fabricTimeout: 5m
  cleanPeriod: 5m
  relapses: 2
  relapseWindow: 24h
  agentTimeout: 40s
  breakerShare: 0.4
  breakerMinimum: 3
  breakerWindow: 5m

# json or text, for all of Hotseat's Pods.
logFormat: json

# Added to the security context of the operator's, agent's and gateway's Pods, like {runAsUser: 1234}.
podSecurityContext: {}

# On every object of the chart but the CRDs, and on the operator's, agent's, gateway's and engines' Pods.
commonLabels: {}
# On the same.
commonAnnotations: {}

# Defaults for the Pods of all models. A model's podTemplate overrides them.
engine:
  # For an engine's container. Its memory request is worked out for each model. A limit that is not given here is
  # set only where a ResourceQuota or a LimitRange calls for one.
  resources:
    requests: {cpu: 50m}
  # For the sizing Pod, which takes none from podTemplate.
  sizingResources: {requests: {cpu: 50m, memory: 256Mi}}
  # Empty: the cluster's default.
  priorityClassName: ""
  # On engine and sizing Pods.
  podLabels: {}
  # On the same.
  podAnnotations: {}

operator:
  # One leads, and the others stand by.
  replicas: 2
  # Where its Pods may run.
  nodeSelector: {}
  # For its Pods.
  tolerations: []
  # For its Pods, in Kubernetes' form.
  affinity: {}
  # Like [{topologyKey: topology.kubernetes.io/zone}]. One without a labelSelector selects its own Pods.
  # Empty: over nodes, where that is possible.
  topologySpreadConstraints: []
  # The chart makes hotseat-critical, whose value is 1,000,000. Empty: the cluster's default.
  priorityClassName: hotseat-critical
  # On its Pods.
  podLabels: {}
  # On its Pods.
  podAnnotations: {}
  # For its container.
  resources:
    requests: {cpu: 100m, memory: 192Mi}
  # A Secret of yours in Hotseat's namespace, whose `key` is the control key. Empty: the operator draws one.
  controlKeySecret: ""

agent:
  # Beside the pool's. With {nvidia.com/gpu.deploy.client: "true"}, a driver upgrade waits for the agent to end.
  nodeSelector: {}
  # Such as hotseat-critical. Empty: the cluster's default.
  priorityClassName: ""
  # On its Pods.
  podLabels: {}
  # On its Pods.
  podAnnotations: {}
  # For its container.
  resources:
    requests: {cpu: 10m, memory: 128Mi}

gateway:
  # With one, new requests are refused while its node drains.
  replicas: 2
  # ClusterIP, NodePort or LoadBalancer.
  serviceType: ClusterIP
  # On its Service, as for a load balancer's idle time.
  serviceAnnotations: {}
  # A Secret in Hotseat's namespace with the keys that clients need, as in docs/share-cluster.md. Empty: none is asked for.
  apiKeySecret: ""
  # The origins whose web pages may call it, such as https://chat.example.com, or "*" for any. Empty: none may.
  allowedOrigins: []
  # Where its Pods may run.
  nodeSelector: {}
  # For its Pods.
  tolerations: []
  # For its Pods, in Kubernetes' form.
  affinity: {}
  # Like [{topologyKey: topology.kubernetes.io/zone}]. One without a labelSelector selects its own Pods.
  # Empty: over nodes, where that is possible.
  topologySpreadConstraints: []
  # Such as hotseat-critical. Empty: the cluster's default.
  priorityClassName: ""
  # On its Pods.
  podLabels: {}
  # On its Pods.
  podAnnotations: {}
  # For its container.
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  ingress:
    # An Ingress for the gateway.
    enabled: false
    # Empty: the cluster's default.
    className: ""
    # The name that clients call, like llm.example.com.
    host: ""
    # A Secret with that host's certificate, in Hotseat's namespace. Empty: no TLS.
    tlsSecret: ""
    # Over the chart's own, which allow long streams and large uploads through ingress-nginx, HAProxy and OpenShift's router.
    annotations: {}
  httpRoute:
    # An HTTPRoute for the gateway. It needs the Gateway API's CRDs.
    enabled: false
    # The Gateway's listener, which holds the certificate, like [{name: public, namespace: edge, sectionName: https}].
    parentRefs: []
    # Empty: the listener's.
    hostnames: []
    # For a whole request, with its stream. 0s: none. Empty, for a Gateway that has no timeouts: its default.
    timeout: 0s
    # On the HTTPRoute.
    annotations: {}

store:
  # A Secret in Hotseat's namespace whose `url` is a PostgreSQL URL, as in docs/store.md. Files, batches, stored
  # responses and usage need it. Empty: their routes say so.
  databaseSecret: ""

tracing:
  # An OpenTelemetry collector that takes OTLP over HTTP, like http://collector.monitoring:4318. Gateways and
  # engines send it each request's spans. Changing it replaces the engines, one at a time.
  endpoint: ""

monitoring:
  # For the operator, agent, gateway, and engines in all namespaces. They need the Prometheus Operator's CRDs.
  podMonitors: false
  # A PrometheusRule, which needs them too.
  alerts: false
  # How often the PodMonitors scrape.
  interval: 30s
  # On the PodMonitors and the PrometheusRule, for a Prometheus that selects by label.
  labels: {}
  # A ConfigMap with the Grafana dashboard.
  dashboard: false
  # The labels by which Grafana's sidecar finds it.
  dashboardLabels: {grafana_dashboard: "1"}
