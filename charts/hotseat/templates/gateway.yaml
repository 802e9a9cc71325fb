{{- $this := list . "gateway" }}
{{ include "hotseat.account" $this }}
rules:
  - {apiGroups: [hotseat.dev], resources: [sharedgpus], verbs: [list, watch]}
  # So that no model answers to a name that begins with another namespace.
  - {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
---
{{ include "hotseat.tenantRole" $this }}
rules:
  - {apiGroups: [hotseat.dev], resources: [modeldeployments], verbs: [list, watch]}
  # So that a Pod that is leaving stays for as long as a model's Service leads to it.
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list]}
---
{{ include "hotseat.role" $this }}
rules:
  # To ask the operator for a replica of a model at zero.
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [hotseat-wakes], verbs: [patch]}
  # To say on the status page that no operator leads.
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [hotseat-operator], verbs: [get]}
  {{- if .Values.gateway.apiKeySecret }}
  # To prove to engines that it is a gateway that names a request's key.
  - {apiGroups: [""], resources: [secrets], resourceNames: [hotseat-gateway-key], verbs: [get]}
  {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "hotseat.metadata" (append $this (dict "annotations" .Values.gateway.serviceAnnotations)) | nindent 2 }}
spec:
  type: {{ .Values.gateway.serviceType }}
  selector:
    {{- include "hotseat.selector" "gateway" | nindent 4 }}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "hotseat.metadata" $this | nindent 2 }}
spec:
  replicas: {{ .Values.gateway.replicas }}
  selector:
    matchLabels:
      {{- include "hotseat.selector" "gateway" | nindent 6 }}
  template:
    metadata:
      {{- include "hotseat.podMetadata" $this | nindent 6 }}
    spec:
      {{- include "hotseat.pod" $this | nindent 6 }}
      {{- include "hotseat.scheduling" $this | nindent 6 }}
      # As the first process, it would ignore a SIGTERM that came while it was starting.
      shareProcessNamespace: true
      # Open requests get five minutes to finish.
      terminationGracePeriodSeconds: 310
      volumes:
      {{- with (.Values.store).databaseSecret }}
        # Optional, so that a gateway serves its models even without it.
        - {name: store, secret: {secretName: {{ quote . }}, optional: true}}
      {{- end }}
      {{- with .Values.gateway.apiKeySecret }}
        # Optional, so that deleting the Secret empties the folder, and with that revokes its keys.
        - {name: keys, secret: {secretName: {{ quote . }}, optional: true}}
      {{- end }}
      containers:
        - {{ include "hotseat.container" $this | indent 10 | trim }}
          env:
            - {name: HOTSEAT_LOG_FORMAT, value: {{ .Values.logFormat }}}
          args:
            {{- range .Values.watchNamespaces }}
            - --watch-namespace={{ . }}
            {{- end }}
            {{- range .Values.gateway.allowedOrigins }}
            - {{ printf "--allowed-origins=%s" . | quote }}
            {{- end }}
            {{- if .Values.gateway.apiKeySecret }}
            - --api-key-dir=/etc/hotseat/keys
            {{- end }}
            {{- if (.Values.store).databaseSecret }}
            - --database-url-file=/etc/hotseat/store/url
            {{- end }}
            {{- with (.Values.tracing).endpoint }}
            - {{ printf "--otlp-traces-endpoint=%s" . | quote }}
            {{- end }}
          volumeMounts:
            {{- if .Values.gateway.apiKeySecret }}
            - {name: keys, mountPath: /etc/hotseat/keys, readOnly: true}
            {{- end }}
            {{- if (.Values.store).databaseSecret }}
            - {name: store, mountPath: /etc/hotseat/store, readOnly: true}
            {{- end }}
          ports:
            - {name: http, containerPort: 8080}
            - {name: metrics, containerPort: 8081}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 1
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
