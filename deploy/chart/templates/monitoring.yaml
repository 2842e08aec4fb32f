{{- if .Values.metrics.podMonitor.enabled -}}
{{- range $component, $port := dict "gateway" "http" "worker" "metrics" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "trialflow.name" $ }}-{{ $component }}
  namespace: {{ quote $.Release.Namespace }}
  labels: {{ merge (include "trialflow.labels" (list $ $component) | fromYaml) $.Values.metrics.podMonitor.labels | toJson }}
spec:
  selector:
    matchLabels: {{- include "trialflow.selector" (list $ $component) | nindent 6 }}
  podMetricsEndpoints:
    - port: {{ $port }}
      {{- if eq $component "gateway" }}
      authorization:
        credentials: { name: {{ include "trialflow.tokenSecret" $ | quote }}, key: {{ quote $.Values.token.key }} }
      {{- end }}
{{- end }}
{{- end }}
