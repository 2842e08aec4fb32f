{{- if .Values.selfContained.enabled -}}
{{- $it := list . "store" -}}
apiVersion: v1
kind: Secret
metadata: {{- include "trialflow.metadata" $it | nindent 2 }}
data:
  AWS_ACCESS_KEY_ID: {{ b64enc "trialflow" }}
  AWS_SECRET_ACCESS_KEY: {{ include "trialflow.keptSecret" (list . "store" "AWS_SECRET_ACCESS_KEY") }}
---
{{ include "trialflow.serverNetwork" (list . 8333 "store") }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "trialflow.metadata" $it | nindent 2 }}
spec:
  serviceName: {{ include "trialflow.name" . }}-store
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
        - name: store
          image: {{ quote .Values.selfContained.storeImage }}
          command: [weed, server]
          args:
            - -dir=/data
            # Only S3 asks for a key, so the other parts stay on loopback.
            - -ip=127.0.0.1
            - -ip.bind=127.0.0.1
            - -s3
            - {{ printf "-s3.ip.bind=%s" .Values.listenAddress | quote }}
            - -s3.port.iceberg=0
            - -master.telemetry=false
            - -master.volumeSizeLimitMB=256
            - -volume.max=0
            - -volume.preStopSeconds=0
          envFrom:
            - secretRef: { name: {{ include "trialflow.name" . }}-store }
          # The server has started once it has the bucket, which this makes.
          startupProbe:
            exec:
              command:
                - sh
                - -c
                - wget -qO /dev/null http://127.0.0.1:8333/healthz && echo "s3.bucket.create -name trialflow; s3.bucket.list" | weed shell -master=127.0.0.1:9333 | grep -q 'trialflow.*size'
            periodSeconds: 1
            timeoutSeconds: 20
            failureThreshold: 300
          securityContext: {{ toJson .Values.securityContext }}
          resources: {{ toJson .Values.selfContained.resources }}
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: tmp, emptyDir: {} }
{{- end }}
