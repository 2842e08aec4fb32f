{{/* What values.schema.json could only say obscurely: which values go together. */}}
{{- define "trialflow.check" -}}
{{- with .Values -}}
{{- if not .image.repository -}}
{{- fail "Set image.repository to an image that you built from deploy/Dockerfile." -}}
{{- end -}}
{{- if and .selfContained.enabled (or .temporal.address .store.url) -}}
{{- fail "selfContained.enabled brings its own Temporal and store. Leave out temporal.address and store.url, or turn it off." -}}
{{- end -}}
{{- if not (or .selfContained.enabled (and .temporal.address .store.url)) -}}
{{- fail "Set temporal.address and store.url, or selfContained.enabled=true for a first try." -}}
{{- end -}}
{{- if ne (empty .builds.registry) (empty .builds.address) -}}
{{- fail "Building a task's Dockerfile takes both builds.registry and builds.address." -}}
{{- end -}}
{{- end -}}
{{- end -}}
