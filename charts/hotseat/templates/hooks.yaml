{{- define "hotseat.hookPod" -}}
{{- $ := index . 0 -}}
{{ include "hotseat.pod" (list $ "operator") }}
{{ include "hotseat.nodes" $.Values.operator }}
{{- with ($.Values.operator.affinity).nodeAffinity }}
affinity: {nodeAffinity: {{ toJson . }}}
{{- end }}
restartPolicy: Never
containers:
  - {{ include "hotseat.container" (list $ "hook") | indent 4 | trim }}
    args: [{{ index . 1 }}, --settings, {{ include "hotseat.settings" $ }}]
{{- end }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- $hook := dict "helm.sh/hook" "pre-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
  {{- include "hotseat.metadata" (list . "uninstall" (dict "annotations" $hook)) | nindent 2 }}
spec:
  backoffLimit: 2
  template:
    metadata:
      labels: {{ include "hotseat.text" (list .Values.commonLabels) }}
      annotations: {{ include "hotseat.text" (list .Values.commonAnnotations) }}
    spec:
      {{- include "hotseat.hookPod" (list . "uninstall") | nindent 6 }}
---
apiVersion: v1
kind: Pod
metadata:
  {{- $hook = dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation" }}
  {{- include "hotseat.metadata" (list . "test" (dict "annotations" $hook)) | nindent 2 }}
spec:
  {{- include "hotseat.hookPod" (list . "test") | nindent 2 }}
