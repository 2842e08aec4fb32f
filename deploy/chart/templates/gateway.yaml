{{- $name := include "trialflow.name" . -}}
{{- $it := list . "gateway" -}}
{{- $own := .Values.gateway -}}
{{- $image := include "trialflow.image" (list . $own.imageTag) -}}
# It has no rights. It is here for a cloud's workload identity.
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "trialflow.metadata" $it | nindent 2 }}
  annotations: {{ toJson $own.serviceAccountAnnotations }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Service
metadata: {{- include "trialflow.metadata" $it | nindent 2 }}
  annotations: {{ toJson $own.service.annotations }}
spec:
  type: {{ $own.service.type }}
  selector: {{- include "trialflow.selector" $it | nindent 4 }}
  ports:
    - { name: http, port: {{ int $own.service.port }}, targetPort: http }
---
{{ include "trialflow.disruptionBudget" $it }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "trialflow.metadata" $it | nindent 2 }}
spec:
  {{- if not (kindIs "invalid" $own.replicas) }}
  replicas: {{ int $own.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 50% }
  selector:
    matchLabels: {{- include "trialflow.selector" $it | nindent 6 }}
  template:
    metadata:
      labels: {{ merge (include "trialflow.labels" $it | fromYaml) $own.podLabels | toJson }}
      annotations:
        checksum/config: {{ include (print .Template.BasePath "/config.yaml") . | sha256sum }}
        {{- with $own.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      serviceAccountName: {{ $name }}-gateway
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add $own.stopDelaySeconds 30 }}
      {{- include "trialflow.podBasics" . | nindent 6 }}
      {{- include "trialflow.spread" $it | nindent 6 }}
      {{- include "trialflow.placement" $own | indent 6 }}
      {{- with .Values.agents.entries }}
      initContainers:
        - name: agents
          image: {{ $image }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args:
            - agents
            - install
            {{- range $agent, $entry := . }}
            - /etc/trialflow/agents/{{ $agent }}.yaml
            {{- end }}
          securityContext: {{ toJson $.Values.securityContext }}
          resources: {{ toJson $own.resources }}
          volumeMounts:
            - { name: data, mountPath: /var/lib/trialflow }
            - { name: agents, mountPath: /etc/trialflow/agents, readOnly: true }
      {{- end }}
      containers:
        - name: gateway
          image: {{ $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - --no-worker
            - {{ printf "--host=%s" .Values.listenAddress | quote }}
            - --port=11000
            {{- include "trialflow.args" . | nindent 12 }}
            {{- if .Values.tasks.upload }}
            - --allow-task-upload
            {{- end }}
            {{- if .Values.tasks.volume }}
            - --tasks-dir=/tasks
            {{- end }}
            {{- range $own.args }}
            - {{ include "trialflow.text" . }}
            {{- end }}
          env:
            {{- include "trialflow.env" . | nindent 12 }}
            {{- range $own.env }}
            - {{ toJson . }}
            {{- end }}
          {{- include "trialflow.envFrom" . | nindent 10 }}
          ports:
            - { name: http, containerPort: 11000 }
          {{- include "trialflow.probes" "http" | nindent 10 }}
          {{- with $own.stopDelaySeconds }}
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ int . | quote }}]
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {{ toJson .Values.securityContext }}
          resources: {{ toJson $own.resources }}
          volumeMounts:
            {{- include "trialflow.mounts" . | nindent 12 }}
            {{- if .Values.tasks.volume }}
            - { name: tasks, mountPath: /tasks, subPath: {{ toJson .Values.tasks.subPath }}, readOnly: true }
            {{- end }}
      volumes:
        - { name: data, emptyDir: {} }
        {{- include "trialflow.volumes" . | nindent 8 }}
        {{- with .Values.tasks.volume }}
        - {{ merge (dict "name" "tasks") . | toJson }}
        {{- end }}
        {{- if .Values.agents.entries }}
        - { name: agents, configMap: { name: {{ $name }}-agent-names } }
        {{- end }}
