{{- if not .Values.token.existingSecret -}}
apiVersion: v1
kind: Secret
metadata: {{- include "trialflow.metadata" (list . "token") | nindent 2 }}
data:
  {{ quote .Values.token.key }}: {{ include "trialflow.keptSecret" (list . "token" .Values.token.key) }}
{{- end }}
