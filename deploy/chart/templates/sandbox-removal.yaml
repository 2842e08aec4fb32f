{{- define "trialflow.removalHook" -}}
annotations:
  helm.sh/hook: post-delete
  helm.sh/hook-weight: {{ quote . }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end -}}
{{- $name := include "trialflow.name" . -}}
{{- $it := list . "uninstall" -}}
{{- $terms := list -}}
{{- range $key, $value := include "trialflow.sandboxLabels" . | fromYaml -}}
{{- $terms = append $terms (printf "%s=%s" $key $value) -}}
{{- end -}}
# Only its own worker deletes a sandbox's pod. This runs after an uninstall, when no worker can make another.
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "trialflow.metadata" $it | nindent 2 }}
  {{- include "trialflow.removalHook" 0 | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "trialflow.sandboxMetadata" $it | nindent 2 }}
  {{- include "trialflow.removalHook" 0 | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "trialflow.sandboxMetadata" $it | nindent 2 }}
  {{- include "trialflow.removalHook" 1 | nindent 2 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "trialflow.sandboxName" . }}-uninstall }
subjects:
  - { kind: ServiceAccount, name: {{ $name }}-uninstall, namespace: {{ quote .Release.Namespace }} }
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "trialflow.metadata" $it | nindent 2 }}
  {{- include "trialflow.removalHook" 2 | nindent 2 }}
spec:
  backoffLimit: 3
  activeDeadlineSeconds: 240
  template:
    metadata:
      labels: {{- include "trialflow.labels" $it | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}-uninstall
      restartPolicy: Never
      {{- include "trialflow.podBasics" . | nindent 6 }}
      {{- include "trialflow.placement" .Values.worker | indent 6 }}
      containers:
        - name: remove-sandboxes
          image: {{ include "trialflow.image" (list . "") }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [node, --input-type=module, --eval, {{ .Files.Get "files/remove-sandboxes.mjs" | include "trialflow.text" }}]
          env:
            - { name: NAMESPACE, value: {{ include "trialflow.sandboxNamespace" . | quote }} }
            - { name: SELECTOR, value: {{ join "," $terms | quote }} }
          securityContext: {{ toJson .Values.securityContext }}
          resources: {{ toJson .Values.gateway.resources }}
