{{/* What every restricted pod of the chart has. */}}
{{- define "trialflow.podBasics" -}}
# A Service named "temporal" or "trialflow" would otherwise set variables that look like settings.
enableServiceLinks: false
securityContext: {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{ include "trialflow.pullSecrets" . }}
{{- end -}}

{{- define "trialflow.pullSecrets" -}}
{{- with .Values.image.pullSecrets -}}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end -}}

{{/* Takes the values of `gateway` or `worker`. */}}
{{- define "trialflow.placement" -}}
{{- range $key, $value := pick . "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end -}}

{{/* Takes the root and a component. */}}
{{- define "trialflow.spread" -}}
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "trialflow.selector" . | nindent 8 }}
{{- end -}}

{{- define "trialflow.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "trialflow.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "trialflow.selector" . | nindent 6 }}
{{- end -}}

{{/* Takes the root and a size. A StatefulSet cannot change this, so it has no labels that could. */}}
{{- define "trialflow.claim" -}}
volumeClaimTemplates:
  - metadata:
      name: data
    spec:
      accessModes: [ReadWriteOnce]
      {{- with (first .).Values.storageClass }}
      storageClassName: {{ quote . }}
      {{- end }}
      resources:
        requests:
          storage: {{ last . | quote }}
{{- end -}}

{{/*
Takes a port's name. /livez depends on nothing outside the process: with /health, an outage of Temporal would restart
every pod, or take every gateway out of its Service. The startup probe outlasts --start-timeout.
*/}}
{{- define "trialflow.probes" -}}
startupProbe:
  httpGet: { path: /livez, port: {{ . }} }
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: 660
  terminationGracePeriodSeconds: 30
livenessProbe:
  httpGet: { path: /livez, port: {{ . }} }
  periodSeconds: 15
  timeoutSeconds: 10
  failureThreshold: 6
  # A hung worker must not be given the hours of a drain.
  terminationGracePeriodSeconds: 30
{{- end -}}

{{- define "trialflow.args" -}}
- --sandbox=kubernetes
- --start-timeout=600
- --host-grace={{ int .Values.hostGraceSeconds }}
{{- end -}}

{{/* Settings that are variables also hold for the commands that you run with `kubectl exec`. */}}
{{- define "trialflow.env" -}}
{{- $name := include "trialflow.name" . -}}
{{- $plain := dict
  "HARBOR_ENV_TYPE" "kubernetes"
  "TRIALFLOW_LOG_LEVEL" .Values.logLevel
  "TRIALFLOW_TASK_QUEUE" .Values.temporal.taskQueue
  "TRIALFLOW_KUBE_NAMESPACE" (include "trialflow.sandboxNamespace" .)
  "TRIALFLOW_KUBE_POD_TEMPLATE" "/etc/trialflow/config/pod-template.yaml"
  "TRIALFLOW_IMAGE_REGISTRY" .Values.builds.registry -}}
{{- if .Values.selfContained.enabled -}}
{{- $plain = merge $plain (dict
  "TEMPORAL_ADDRESS" (printf "%s-temporal:7233" $name)
  "TRIALFLOW_TRIALS_DIR" "s3://trialflow/trials"
  "AWS_ENDPOINT_URL" (printf "http://%s-store:8333" $name)) -}}
{{- else -}}
{{- $plain = merge $plain (dict
  "TEMPORAL_ADDRESS" .Values.temporal.address
  "TEMPORAL_NAMESPACE" .Values.temporal.namespace
  "TEMPORAL_TLS" (ternary "true" "" .Values.temporal.tls)
  "TRIALFLOW_TRIALS_DIR" .Values.store.url
  "AWS_REGION" .Values.store.region
  "AWS_ENDPOINT_URL" .Values.store.endpoint) -}}
{{- end -}}
- name: TRIALFLOW_TOKEN
  valueFrom:
    secretKeyRef: { name: {{ include "trialflow.tokenSecret" . | quote }}, key: {{ quote .Values.token.key }} }
{{- range $key, $value := $plain }}
{{- if $value }}
- name: {{ $key }}
  value: {{ include "trialflow.text" $value }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "trialflow.envFrom" -}}
{{- $secrets := list .Values.temporal.existingSecret .Values.store.existingSecret -}}
{{- if .Values.selfContained.enabled -}}
{{- $secrets = list (printf "%s-store" (include "trialflow.name" .)) -}}
{{- end -}}
{{- with compact $secrets | uniq -}}
envFrom:
  {{- range . }}
  - secretRef: { name: {{ quote . }} }
  {{- end }}
{{- end -}}
{{- end -}}

{{- define "trialflow.mounts" -}}
- { name: data, mountPath: /var/lib/trialflow }
- { name: config, mountPath: /etc/trialflow/config, readOnly: true }
- { name: home, mountPath: /home/trialflow }
- { name: tmp, mountPath: /tmp }
{{- range .Values.volumeMounts }}
- {{ toJson . }}
{{- end }}
{{- end -}}

{{- define "trialflow.volumes" -}}
- { name: config, configMap: { name: {{ include "trialflow.name" . }}-config } }
- { name: home, emptyDir: {} }
- { name: tmp, emptyDir: {} }
{{- range .Values.volumes }}
- {{ toJson . }}
{{- end }}
{{- end -}}
