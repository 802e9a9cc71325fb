{{- /* Engines' policies are made by the operator, in the models' namespaces. */}}
{{- if .Values.networkPolicies.enabled }}
{{- range $component := list "operator" "agent" "gateway" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "hotseat.metadata" (list $ $component) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "hotseat.selector" $component | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- if eq $component "gateway" }}
    # The range has a port for each model whose own Service goes through the gateways.
    - ports: [{port: http}, {port: 20000, endPort: 29999}]
    {{- end }}
    {{- with $.Values.networkPolicies.scrapers }}
    - {ports: [{port: metrics}], from: {{ toJson . }}}
    {{- end }}
{{- end }}
{{- end }}
