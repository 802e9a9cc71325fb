{{- $this := list . "operator" }}
{{ include "hotseat.account" $this }}
rules:
  - {apiGroups: [hotseat.dev], resources: [sharedgpus], verbs: [list, watch]}
  - {apiGroups: [hotseat.dev], resources: [sharedgpus/status], verbs: [patch]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [node.k8s.io], resources: [runtimeclasses], verbs: [list, watch]}
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
{{ include "hotseat.tenantRole" $this }}
rules:
  - {apiGroups: [hotseat.dev], resources: [modeldeployments], verbs: [list, watch]}
  - {apiGroups: [hotseat.dev], resources: [modeldeployments/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, create, patch, delete]}
  # To raise a Pod's memory request for its first adapter.
  - {apiGroups: [""], resources: [pods/resize], verbs: [patch]}
  - {apiGroups: [""], resources: [services], verbs: [get, list, watch, create, patch, delete]}
  # To lead a model's Service to the gateways.
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get{{ if .Values.modelCache.enabled }}, create{{ end }}]}
  # To give Pods resources that they admit.
  - {apiGroups: [""], resources: [resourcequotas, limitranges], verbs: [list]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch, create, patch, delete]}
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch, delete{{ if .Values.networkPolicies.enabled }}, create, patch{{ end }}]
---
{{ include "hotseat.role" $this }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, create, delete]}
  # An apply names the Secret that it makes, so `create` too is limited to these.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [hotseat-control-key, hotseat-control-keyring, hotseat-gateway-key]
    verbs: [get, create, patch]
  {{- with .Values.operator.controlKeySecret }}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ quote . }}], verbs: [get]}
  {{- end }}
  - {apiGroups: [apps], resources: [deployments], resourceNames: [hotseat-operator], verbs: [get]}
  # To give the agent its runtime class, and to run one on each node of a held pool.
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [hotseat-agent], verbs: [get, patch]}
---
# The operator fills it, unless operator.controlKeySecret names another.
apiVersion: v1
kind: Secret
metadata:
  {{- include "hotseat.metadata" (list . "control-key") | nindent 2 }}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  {{- include "hotseat.clusterMetadata" (list . "reservation") | nindent 2 }}
description: Pods that hold GPUs for Hotseat. They wait for a GPU in use, and are not pushed off one.
value: 1000000
preemptionPolicy: Never
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  {{- include "hotseat.clusterMetadata" (list . "critical") | nindent 2 }}
description: Hotseat's own programs. While no operator runs, no sleeping model wakes.
value: 1000000
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "hotseat.metadata" $this | nindent 2 }}
spec:
  replicas: {{ .Values.operator.replicas }}
  selector:
    matchLabels:
      {{- include "hotseat.selector" "operator" | nindent 6 }}
  template:
    metadata:
      {{- include "hotseat.podMetadata" $this | nindent 6 }}
    spec:
      {{- include "hotseat.pod" $this | nindent 6 }}
      {{- include "hotseat.scheduling" $this | nindent 6 }}
      # As the first process, it would ignore a SIGTERM that came while it was starting.
      shareProcessNamespace: true
      containers:
        - {{ include "hotseat.container" $this | indent 10 | trim }}
          args: [--settings, {{ include "hotseat.settings" . }}]
          env:
            - {name: HOTSEAT_LOG_FORMAT, value: {{ .Values.logFormat }}}
          ports:
            - {name: metrics, containerPort: 8080}
            - {name: health, containerPort: 8081}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 1
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 5
            timeoutSeconds: 10
