{{- $name := include "trialflow.name" . -}}
{{- $it := list . "worker" -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "trialflow.metadata" $it | nindent 2 }}
  annotations: {{ toJson .Values.worker.serviceAccountAnnotations }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "trialflow.sandboxMetadata" $it | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, create, delete]
  # A WebSocket begins as a GET.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [""]
    resources: [resourcequotas]
    verbs: [list]
  # So that only one worker builds an image.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "trialflow.sandboxMetadata" $it | nindent 2 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "trialflow.sandboxName" . }}-worker }
subjects:
  - { kind: ServiceAccount, name: {{ $name }}-worker, namespace: {{ quote .Release.Namespace }} }
---
# A worker that is told to stop asks whether it is being replaced or scaled away.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "trialflow.metadata" $it | nindent 2 }}
rules:
  - apiGroups: [apps]
    resources: [statefulsets/scale]
    resourceNames: [{{ $name }}-worker]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "trialflow.metadata" $it | nindent 2 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-worker }
subjects:
  - { kind: ServiceAccount, name: {{ $name }}-worker, namespace: {{ quote .Release.Namespace }} }
