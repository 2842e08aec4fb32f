{{- include "trialflow.check" . -}}
{{- $ours := dict "metadata" (dict "labels" (include "trialflow.sandboxLabels" . | fromYaml)) -}}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "trialflow.metadata" (list . "config") | nindent 2 }}
data:
  pod-template.yaml: {{ mergeOverwrite (deepCopy .Values.sandboxes.podTemplate) $ours | toYaml | toJson }}
{{- with .Values.agents.entries }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "trialflow.metadata" (list $ "agents") | nindent 2 }}
data:
  {{- range $name, $entry := . }}
  {{ printf "%s.yaml" $name | quote }}: {{ toYaml $entry | toJson }}
  {{- end }}
---
# A gateway must know an agent's name, and has no use for its files.
apiVersion: v1
kind: ConfigMap
metadata: {{- include "trialflow.metadata" (list $ "agent-names") | nindent 2 }}
data:
  {{- range $name, $entry := . }}
  {{ printf "%s.yaml" $name | quote }}: "command: exit 1"
  {{- end }}
{{- end }}
