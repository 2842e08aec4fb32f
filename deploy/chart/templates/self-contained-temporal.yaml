{{- if .Values.selfContained.enabled -}}
{{- $it := list . "temporal" -}}
{{ include "trialflow.serverNetwork" (list . 7233 "temporal") }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "trialflow.metadata" $it | nindent 2 }}
spec:
  serviceName: {{ include "trialflow.name" . }}-temporal
  # The other policy never replaces a pod that cannot start, even once its values are corrected.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "trialflow.selector" $it | nindent 6 }}
  {{- include "trialflow.claim" (list . .Values.selfContained.size) | nindent 2 }}
  template:
    metadata:
      labels: {{- include "trialflow.labels" $it | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 10
      {{- include "trialflow.podBasics" . | nindent 6 }}
      containers:
        - name: temporal
          image: {{ quote .Values.selfContained.temporalImage }}
          command: [temporal, server, start-dev]
          # Tuned like the embedded server, in temporal/dev-server.ts.
          args:
            - {{ printf "--ip=%s" .Values.listenAddress | quote }}
            - --ui-ip=127.0.0.1
            - --db-filename=/data/temporal.db
            - --log-level=error
            - --sqlite-pragma=journal_mode=WAL
            - --sqlite-pragma=synchronous=NORMAL
            - --dynamic-config-value=history.transferProcessorMaxPollRPS=1000
            - --dynamic-config-value=system.enableActivityEagerExecution=true
            - --dynamic-config-value=matching.numTaskqueueReadPartitions=1
            - --dynamic-config-value=matching.numTaskqueueWritePartitions=1
            - --dynamic-config-value=matching.enableFairness=true
          env:
            # The image does not know this user, and the server will not start without its name and home.
            - { name: USER, value: temporal }
            - { name: HOME, value: /tmp }
          startupProbe:
            tcpSocket: { port: 7233 }
            periodSeconds: 1
            failureThreshold: 300
          securityContext: {{ toJson .Values.securityContext }}
          resources: {{ toJson .Values.selfContained.resources }}
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: tmp, emptyDir: {} }
{{- end }}
