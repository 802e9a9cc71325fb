{{- $this := list . "agent" }}
{{- $gpus := not .Values.pool.cpuDevices }}
{{- /* Under auto it asks in both ways, and the operator adds the runtime class if that exists. */}}
{{- $auto := eq .Values.gpu.injection "auto" }}
{{- $cdi := eq .Values.gpu.injection "cdi" }}
{{ include "hotseat.account" $this }}
rules:
  - {apiGroups: [hotseat.dev], resources: [sharedgpus], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [hotseat.dev], resources: [sharedgpus/status], verbs: [patch]}
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
---
{{ include "hotseat.role" $this }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, patch]}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "hotseat.metadata" $this | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "hotseat.selector" "agent" | nindent 6 }}
  template:
    metadata:
      {{- $all := dict (print .Values.gpu.cdi.annotationPrefix "agent") (print .Values.gpu.cdi.kind "=all") }}
      {{- include "hotseat.podMetadata" (append $this (and $gpus (or $cdi $auto) | ternary $all dict)) | nindent 6 }}
    spec:
      {{- include "hotseat.pod" $this | nindent 6 }}
      # To see that a force-deleted engine's processes have ended, before its memory goes to another.
      hostPID: true
      nodeSelector: {{ include "hotseat.text" (list .Values.pool.nodeSelector .Values.agent.nodeSelector) }}
      tolerations: {{ toJson .Values.pool.tolerations }}
      {{- with .Values.agent.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- /* From then on the operator keeps the class, and Helm 4 would refuse to change a field of another's. */}}
      {{- if and .Release.IsInstall $gpus (not (or $cdi $auto)) .Values.gpu.runtimeClassName }}
      runtimeClassName: {{ .Values.gpu.runtimeClassName }}
      {{- end }}
      {{- if $gpus }}
      # It keeps the GPUs open to hear their Xids, so it leaves a node whose driver or MIG layout is changing.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  {{- range list "client" "device-plugin" }}
                  - key: nvidia.com/gpu.deploy.{{ . }}
                    operator: NotIn
                    values: [paused-for-driver-upgrade, paused-for-mig-change]
                  {{- end }}
      {{- end }}
      containers:
        - {{ include "hotseat.container" $this | indent 10 | trim }}
          args:
            - --namespace={{ .Release.Namespace }}
            {{- range $name, $value := .Values.health }}
            - --health={{ $name }}={{ $value }}
            {{- end }}
            {{- range .Values.pool.cpuDevices }}
            - --cpu-device={{ . }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 8080}
          env:
            - {name: HOTSEAT_LOG_FORMAT, value: {{ .Values.logFormat }}}
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - {name: NVIDIA_VISIBLE_DEVICES, value: {{ and $gpus (not $cdi) | ternary "all" "void" }}}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
