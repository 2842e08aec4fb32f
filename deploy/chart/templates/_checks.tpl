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
{{- if and .builds.builder.enabled (or .builds.address .builds.tlsSecret) -}}
{{- fail "builds.builder.enabled brings its own BuildKit. Leave out builds.address and builds.tlsSecret, or turn it off." -}}
{{- end -}}
{{- if ne (empty .builds.registry) (not (or .builds.address .builds.builder.enabled)) -}}
{{- fail "Building a task's Dockerfile takes builds.registry, and either builds.address or builds.builder.enabled=true." -}}
{{- end -}}
{{- end -}}
{{- end -}}
