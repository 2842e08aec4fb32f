{{/* Short enough for the suffixes that this chart and a StatefulSet add. */}}
{{- define "trialflow.name" -}}
{{- $name := ternary .Release.Name (printf "%s-trialflow" .Release.Name) (contains "trialflow" .Release.Name) | replace "." "-" -}}
{{- if gt (len $name) 40 -}}
{{- printf "%s-%s" (trunc 33 $name) (sha256sum $name | trunc 6) -}}
{{- else -}}
{{- $name -}}
{{- end -}}
{{- end -}}

{{/* These two take the root and a component. */}}
{{- define "trialflow.selector" -}}
app.kubernetes.io/name: trialflow
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "trialflow.labels" -}}
{{ include "trialflow.selector" . }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}

{{/* The metadata of a component's object in the release's namespace. */}}
{{- define "trialflow.metadata" -}}
name: {{ include "trialflow.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "trialflow.labels" . | nindent 2 }}
{{- end -}}

{{- define "trialflow.sandboxNamespace" -}}
{{ .Values.sandboxes.namespace | default .Release.Namespace }}
{{- end -}}

{{/* Releases of one name may share the sandboxes' namespace, so names and labels there say whose they are. */}}
{{- define "trialflow.sandboxName" -}}
{{ include "trialflow.name" . }}-{{ .Release.Namespace }}
{{- end -}}

{{- define "trialflow.sandboxMetadata" -}}
name: {{ include "trialflow.sandboxName" (first .) }}-{{ last . }}
namespace: {{ include "trialflow.sandboxNamespace" (first .) | quote }}
labels: {{- include "trialflow.labels" . | nindent 2 }}
{{- end -}}

{{- define "trialflow.sandboxLabels" -}}
trialflow.release: {{ .Release.Name | quote }}
trialflow.release-namespace: {{ .Release.Namespace | quote }}
{{- end -}}

{{- define "trialflow.tokenSecret" -}}
{{ .Values.token.existingSecret | default (printf "%s-token" (include "trialflow.name" .)) }}
{{- end -}}

{{/* Takes the root, and a tag to prefer. */}}
{{- define "trialflow.image" -}}
{{- $root := first . -}}
{{ printf "%s:%s" $root.Values.image.repository (last . | default $root.Values.image.tag | default $root.Chart.AppVersion | toString) | quote }}
{{- end -}}

{{/* Kubernetes would expand $(NAME) in an argument or a variable. */}}
{{- define "trialflow.text" -}}
{{ toString . | replace "$" "$$" | toJson }}
{{- end -}}

{{/* Takes the root, a Secret's suffix and a key. Gives the value that the cluster has, or a new one, in base64. */}}
{{- define "trialflow.keptSecret" -}}
{{- $root := first . -}}
{{- $found := lookup "v1" "Secret" $root.Release.Namespace (printf "%s-%s" (include "trialflow.name" $root) (index . 1)) -}}
{{ dig "data" (last .) (randAlphaNum 40 | b64enc) $found | quote }}
{{- end -}}
