{{- /* A stream may be silent until its model has a turn, and a file for a batch may have 200 MB. */}}
{{- with .Values.gateway.ingress }}{{ if .enabled }}
{{- $nginx := dict "proxy-buffering" "off" "proxy-request-buffering" "off" "proxy-body-size" "256m" "proxy-read-timeout" 3600 "proxy-send-timeout" 3600 }}
{{- $suited := dict "haproxy.org/timeout-server" "1h" "haproxy.router.openshift.io/timeout" "1h" }}
{{- range $name, $value := $nginx }}{{ $_ := set $suited (print "nginx.ingress.kubernetes.io/" $name) $value }}{{ end }}
{{- $annotations := include "hotseat.text" (list $suited .annotations) | fromJson }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "hotseat.metadata" (list $ "gateway" (dict "annotations" $annotations)) | nindent 2 }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- $host := required "gateway.ingress.host must name the host that clients call" .host }}
  {{- with .tlsSecret }}
  tls:
    - {hosts: [{{ quote $host }}], secretName: {{ quote . }}}
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: hotseat-gateway, port: {name: http}}
{{- end }}{{ end }}

{{- with .Values.gateway.httpRoute }}{{ if .enabled }}
{{- if not .parentRefs }}{{ fail "gateway.httpRoute.parentRefs must name a Gateway" }}{{ end }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "hotseat.metadata" (list $ "gateway" (dict "annotations" .annotations)) | nindent 2 }}
spec:
  parentRefs: {{ toJson .parentRefs }}
  {{- with .hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - matches:
        - path: {type: PathPrefix, value: /}
      backendRefs:
        - {group: "", kind: Service, name: hotseat-gateway, port: 80, weight: 1}
      {{- /* Values that are reused from an earlier release lack it, and a Gateway's own may be 15s. */}}
      {{- with dig "timeout" "0s" . }}
      timeouts: {request: {{ quote . }}}
      {{- end }}
{{- end }}{{ end }}
