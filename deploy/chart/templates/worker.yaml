{{- $name := include "trialflow.name" . -}}
{{- $it := list . "worker" -}}
{{- $own := .Values.worker -}}
{{- $image := include "trialflow.image" (list . "") -}}
{{- $builds := .Values.builds -}}
{{- if $builds.builder.enabled -}}
{{- $builds = merge (dict "address" (printf "tcp://%s-builder:1234" $name) "tlsSecret" (printf "%s-builder" $name)) $builds -}}
{{- end -}}
apiVersion: v1
kind: Service
metadata: {{- include "trialflow.metadata" $it | nindent 2 }}
spec:
  clusterIP: None
  # A worker that is draining still has metrics.
  publishNotReadyAddresses: true
  selector: {{- include "trialflow.selector" $it | nindent 4 }}
  ports:
    - { name: metrics, port: 9464, targetPort: metrics }
---
{{ include "trialflow.disruptionBudget" $it }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "trialflow.metadata" $it | nindent 2 }}
spec:
  serviceName: {{ $name }}-worker
  {{- if not (kindIs "invalid" $own.replicas) }}
  replicas: {{ int $own.replicas }}
  {{- end }}
  # Workers drain side by side, and one that is stuck keeps no other from starting.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "trialflow.selector" $it | nindent 6 }}
  {{- include "trialflow.claim" (list . $own.size) | nindent 2 }}
  template:
    metadata:
      labels: {{ merge (include "trialflow.labels" $it | fromYaml) $own.podLabels | toJson }}
      {{- $annotations := dict "checksum/config" (include (print .Template.BasePath "/config.yaml") . | sha256sum) }}
      {{- if not .Values.metrics.podMonitor.enabled }}
      {{- $annotations = merge $annotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" "9464") }}
      {{- end }}
      annotations: {{ mergeOverwrite $annotations $own.podAnnotations | toJson }}
    spec:
      serviceAccountName: {{ $name }}-worker
      # Only a worker that is scaled away uses this time. Any other stops at once, and its next pod resumes its trials.
      terminationGracePeriodSeconds: {{ int $own.drainSeconds }}
      {{- include "trialflow.podBasics" . | nindent 6 }}
      {{- include "trialflow.spread" $it | nindent 6 }}
      {{- include "trialflow.placement" $own | indent 6 }}
      {{- if or .Values.agents.install .Values.agents.entries }}
      initContainers:
        - name: agents
          image: {{ $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - agents
            - install
            {{- range .Values.agents.install }}
            - {{ include "trialflow.text" . }}
            {{- end }}
            {{- range $agent, $entry := .Values.agents.entries }}
            - /etc/trialflow/agents/{{ $agent }}.yaml
            {{- end }}
          env: {{ toJson $own.env }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {{ toJson .Values.securityContext }}
          resources: {{ toJson $own.resources }}
          volumeMounts:
            {{- include "trialflow.mounts" . | nindent 12 }}
            {{- if .Values.agents.entries }}
            - { name: agents, mountPath: /etc/trialflow/agents, readOnly: true }
            {{- end }}
      {{- end }}
      containers:
        - name: worker
          image: {{ $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - worker
            - --stateful-set={{ $name }}-worker
            - --max-concurrent={{ int $own.slots }}
            # Unlike a name, the address works from the pod's first moment to the end of a drain.
            - --loop-host=$(POD_IP)
            - --loop-port=11001
            - {{ printf "--metrics-host=%s" .Values.listenAddress | quote }}
            - --metrics-port=9464
            {{- include "trialflow.args" . | nindent 12 }}
            {{- range $index, $policy := .Values.policyKeys }}
            - {{ include "trialflow.text" (printf "--policy-key=%s=POLICY_KEY_%d" $policy.url $index) }}
            {{- end }}
            {{- range $own.args }}
            - {{ include "trialflow.text" . }}
            {{- end }}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: { fieldPath: status.podIP }
            {{- include "trialflow.env" . | nindent 12 }}
            {{- range $index, $policy := .Values.policyKeys }}
            - name: POLICY_KEY_{{ $index }}
              valueFrom:
                secretKeyRef: { name: {{ quote $policy.secret }}, key: {{ quote $policy.key }} }
            {{- end }}
            {{- with $builds.address }}
            - { name: BUILDKIT_HOST, value: {{ include "trialflow.text" . }} }
            {{- end }}
            {{- if $builds.tlsSecret }}
            - { name: TRIALFLOW_BUILDKIT_TLS_DIR, value: /etc/trialflow/buildkit }
            {{- end }}
            {{- if $builds.registrySecret }}
            - { name: DOCKER_CONFIG, value: /etc/trialflow/registry }
            {{- end }}
            {{- range $own.env }}
            - {{ toJson . }}
            {{- end }}
          {{- include "trialflow.envFrom" . | nindent 10 }}
          ports:
            - { name: loop, containerPort: 11001 }
            - { name: metrics, containerPort: 9464 }
          {{- include "trialflow.probes" "metrics" | nindent 10 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {{ toJson .Values.securityContext }}
          resources: {{ toJson $own.resources }}
          volumeMounts:
            {{- include "trialflow.mounts" . | nindent 12 }}
            {{- if $builds.tlsSecret }}
            - { name: buildkit, mountPath: /etc/trialflow/buildkit, readOnly: true }
            {{- end }}
            {{- if $builds.registrySecret }}
            - { name: registry, mountPath: /etc/trialflow/registry, readOnly: true }
            {{- end }}
      volumes:
        {{- include "trialflow.volumes" . | nindent 8 }}
        {{- if .Values.agents.entries }}
        - { name: agents, configMap: { name: {{ $name }}-agents } }
        {{- end }}
        {{- with $builds.tlsSecret }}
        - name: buildkit
          secret:
            secretName: {{ quote . }}
            items:
              - { key: ca.crt, path: ca.pem }
              - { key: tls.crt, path: cert.pem }
              - { key: tls.key, path: key.pem }
        {{- end }}
        {{- with $builds.registrySecret }}
        - name: registry
          secret:
            secretName: {{ quote . }}
            items:
              - { key: .dockerconfigjson, path: config.json }
        {{- end }}
