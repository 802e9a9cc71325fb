{{- $monitoring := .Values.monitoring }}

{{- if $monitoring.podMonitors }}
{{- range $component := list "operator" "agent" "gateway" "engine" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "hotseat.metadata" (list $ $component (dict "labels" $monitoring.labels)) | nindent 2 }}
spec:
  {{- if eq $component "engine" }}
  namespaceSelector: {any: true}
  selector:
    matchLabels: {hotseat.dev/role: engine}
  {{- else }}
  selector:
    matchLabels:
      {{- include "hotseat.selector" $component | nindent 6 }}
  {{- end }}
  podMetricsEndpoints:
    - port: {{ eq $component "engine" | ternary "http" "metrics" }}
      interval: {{ $monitoring.interval }}
      {{- if eq $component "agent" }}
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
      {{- end }}
{{- end }}
{{- end }}

{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "hotseat.metadata" (list $ "alerts" (dict "labels" $monitoring.labels)) | nindent 2 }}
spec:
  {{- .Files.Get "monitoring/rules.yaml" | nindent 2 }}
{{- end }}

{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "hotseat.metadata" (list $ "dashboard" (dict "labels" $monitoring.dashboardLabels)) | nindent 2 }}
data:
  hotseat.json: {{ include "hotseat.dashboard" . | quote }}
{{- end }}
