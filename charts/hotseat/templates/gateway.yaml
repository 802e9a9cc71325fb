{{- $this := list . "gateway" }}
{{ include "hotseat.account" $this }}
rules:
  - {apiGroups: [hotseat.dev], resources: [modeldeployments], verbs: [list, watch]}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "hotseat.metadata" $this | nindent 2 }}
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
      labels:
        {{- include "hotseat.selector" "gateway" | nindent 8 }}
    spec:
      {{- include "hotseat.pod" $this | nindent 6 }}
      # Open requests get five minutes to finish.
      terminationGracePeriodSeconds: 310
      containers:
        - {{ include "hotseat.container" $this | indent 10 | trim }}
          ports:
            - {name: http, containerPort: 8080}
          lifecycle:
            preStop:
              exec: {command: [sleep, "3"]}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 1
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
