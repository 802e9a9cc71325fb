{{- /* Kubernetes' own view, edit and admin take these rules in, and edit and admin take view's. */}}
{{- $aggregate := "rbac.authorization.k8s.io/aggregate-to-" }}
{{- $viewer := dict (print $aggregate "view") true }}
{{- $editor := dict (print $aggregate "edit") true (print $aggregate "admin") true }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "hotseat.clusterMetadata" (list . "viewer" (dict "labels" $viewer)) | nindent 2 }}
rules:
  # SharedGPUs have no namespace, so only a ClusterRoleBinding shows them.
  - apiGroups: [hotseat.dev]
    resources: [modeldeployments, modeldeployments/status, modeldeployments/scale, sharedgpus, sharedgpus/status]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "hotseat.clusterMetadata" (list . "editor" (dict "labels" $editor)) | nindent 2 }}
rules:
  - apiGroups: [hotseat.dev]
    resources: [modeldeployments, modeldeployments/scale]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
