{{- with .Values.sandboxes.quota -}}
apiVersion: v1
kind: ResourceQuota
metadata: {{- include "trialflow.sandboxMetadata" (list $ "quota") | nindent 2 }}
spec:
  hard: {{ toJson . }}
  {{- if eq (include "trialflow.sandboxNamespace" $) $.Release.Namespace }}
  # Only pods with a deadline, as sandboxes have. A full quota must not keep a worker's next pod out.
  scopes: [Terminating]
  {{- end }}
{{- end }}
