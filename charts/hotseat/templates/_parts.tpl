{{/* Names are fixed: SharedGPUs are cluster-wide, so a cluster has one Hotseat. */}}

{{- define "hotseat.selector" -}}
app.kubernetes.io/name: hotseat
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* Takes (list $ component), and perhaps a dict with more `labels` and `annotations`. */}}
{{- define "hotseat.metadata" -}}
namespace: {{ (index . 0).Release.Namespace | quote }}
{{ include "hotseat.clusterMetadata" . }}
{{- end }}

{{/* For an object without a namespace. */}}
{{- define "hotseat.clusterMetadata" -}}
{{- $ := index . 0 }}{{ $more := index (append . dict) 2 | default dict -}}
{{- $own := include "hotseat.selector" (index . 1) | fromYaml -}}
{{- $release := dict "app.kubernetes.io/instance" $.Release.Name "app.kubernetes.io/version" $.Chart.AppVersion -}}
name: hotseat-{{ index . 1 }}
labels: {{ include "hotseat.text" (list $.Values.commonLabels $more.labels $release $own) }}
{{- if or $.Values.commonAnnotations $more.annotations }}
annotations: {{ include "hotseat.text" (list $.Values.commonAnnotations $more.annotations) }}
{{- end }}
{{- end }}

{{/* The metadata of a Pod template. Takes (list $ component), and perhaps more annotations. */}}
{{- define "hotseat.podMetadata" -}}
{{- $all := (index . 0).Values }}{{ $values := get $all (index . 1) -}}
{{- /* By its role, the operator finds a gateway's Pod for the models' Services. */ -}}
{{- $role := ternary (dict "hotseat.dev/role" "gateway") dict (eq (index . 1) "gateway") -}}
labels: {{ include "hotseat.text" (list $all.commonLabels $values.podLabels $role (include "hotseat.selector" (index . 1) | fromYaml)) }}
{{- with include "hotseat.text" (concat (list $all.commonAnnotations $values.podAnnotations) (slice . 2)) | fromJson }}
annotations: {{ toJson . }}
{{- end }}
{{- end }}

{{/* Takes (list $ component). */}}
{{- define "hotseat.pod" -}}
{{- $ := index . 0 -}}
serviceAccountName: hotseat-{{ index . 1 }}
enableServiceLinks: false
imagePullSecrets: {{ toJson $.Values.images.pullSecrets }}
{{- $restricted := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") }}
securityContext: {{ toJson (mergeOverwrite $restricted $.Values.podSecurityContext) }}
{{- end }}

{{/* Which nodes a component's Pods may run on. Takes its values. */}}
{{- define "hotseat.nodes" -}}
nodeSelector: {{ include "hotseat.text" (list .nodeSelector) }}
tolerations: {{ toJson .tolerations }}
{{- with .priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- end }}

{{/* Where the operator's or the gateway's Pods run. Takes (list $ component). */}}
{{- define "hotseat.scheduling" -}}
{{- $values := get (index . 0).Values (index . 1) -}}
{{ include "hotseat.nodes" $values }}
{{- with $values.affinity }}
affinity: {{ toJson . }}
{{- end }}
{{- $itself := dict "matchLabels" (include "hotseat.selector" (index . 1) | fromYaml) }}
{{- $defaults := dict "maxSkew" 1 "whenUnsatisfiable" "ScheduleAnyway" }}
topologySpreadConstraints:
  {{- range $values.topologySpreadConstraints | default (list (dict "topologyKey" "kubernetes.io/hostname")) }}
  {{- $selected := hasKey . "labelSelector" | ternary dict (dict "labelSelector" $itself "matchLabelKeys" (list "pod-template-hash")) }}
  - {{ merge (deepCopy .) $selected $defaults | toJson }}
  {{- end }}
{{- end }}

{{- define "hotseat.settings" -}}
{{- $settings := pick .Values "images" "gpu" "watchNamespaces" "logFormat" "hub" "modelCache" "networkPolicies" "caps" -}}
{{- $pool := set (deepCopy .Values.pool) "nodeSelector" (include "hotseat.text" (list .Values.pool.nodeSelector) | fromJson) -}}
{{- /* `--set` gives a fraction as text. */ -}}
{{- $health := set (deepCopy .Values.health) "breakerShare" (float64 .Values.health.breakerShare) -}}
{{- $names := dict "namespace" .Release.Namespace "deployment" "hotseat-operator" "reservationPriorityClass" "hotseat-reservation" -}}
{{- $engine := .Values.engine | default dict | deepCopy -}}
{{- $_ := set $engine "podLabels" (include "hotseat.text" (list .Values.commonLabels $engine.podLabels) | fromJson) -}}
{{- $_ = set $engine "podAnnotations" (include "hotseat.text" (list .Values.commonAnnotations $engine.podAnnotations) | fromJson) -}}
{{- with (.Values.tracing).endpoint }}{{ $_ = set $names "tracesEndpoint" . }}{{ end -}}
{{- $_ = set $names "controlKeySecret" .Values.operator.controlKeySecret -}}
{{ merge (dict "pool" $pool "health" $health "engine" $engine) $names $settings | toJson | quote }}
{{- end }}

{{/* Takes (list $ component). */}}
{{- define "hotseat.container" -}}
{{- $ := index . 0 -}}
name: {{ index . 1 }}
image: {{ $.Values.images.operator | quote }}
imagePullPolicy: {{ $.Values.images.pullPolicy }}
command: [hotseat, {{ index . 1 }}]
resources: {{ toJson (get $.Values (index . 1) | default $.Values.operator).resources }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Joins a list of dicts of labels or annotations, as JSON. A later one wins. Their values are text, but
`--set label=true` gives a boolean, and toString would write a file's 1234567 with an exponent. */}}
{{- define "hotseat.text" -}}
{{- $joined := dict -}}
{{- range . }}{{ range $name, $value := . | default dict -}}
{{- $_ := set $joined $name (kindIs "string" $value | ternary $value (toJson $value)) -}}
{{- if kindIs "invalid" $value }}{{ $_ = unset $joined $name }}{{ end -}}
{{- end }}{{ end -}}
{{ toJson $joined }}
{{- end }}

{{/* A ServiceAccount with cluster-wide rules. Takes (list $ component), and is followed by the rules. */}}
{{- define "hotseat.account" -}}
{{- $ := index . 0 -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "hotseat.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "hotseat.clusterMetadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: hotseat-{{ index . 1 }}}
subjects:
  - {kind: ServiceAccount, name: hotseat-{{ index . 1 }}, namespace: {{ $.Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "hotseat.clusterMetadata" . | nindent 2 }}
{{- end }}

{{/* Rules for that account in Hotseat's own namespace. Takes (list $ component), and is followed by the rules. */}}
{{- define "hotseat.role" -}}
{{- $ := index . 0 -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "hotseat.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: hotseat-{{ index . 1 }}}
subjects:
  - {kind: ServiceAccount, name: hotseat-{{ index . 1 }}, namespace: {{ $.Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "hotseat.metadata" . | nindent 2 }}
{{- end }}

{{/* Rules for that account in the models' namespaces. Takes (list $ component), and is followed by the rules. */}}
{{- define "hotseat.tenantRole" -}}
{{- $ := index . 0 -}}
{{- $account := printf "hotseat-%s" (index . 1) -}}
{{- $metadata := include "hotseat.clusterMetadata" (list $ (printf "%s-models" (index . 1))) -}}
{{- range uniq $.Values.watchNamespaces | default (list "") }}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ if not . }}Cluster{{ end }}RoleBinding
metadata:
  {{- $metadata | nindent 2 }}
  {{- with . }}
  namespace: {{ quote . }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $account }}-models}
subjects:
  - {kind: ServiceAccount, name: {{ $account }}, namespace: {{ $.Release.Namespace | quote }}}
---
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- $metadata | nindent 2 }}
{{- end }}
