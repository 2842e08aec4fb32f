{{- $own := .Values.builds.builder -}}
{{- if $own.enabled -}}
{{- $it := list . "builder" -}}
{{- $name := printf "%s-builder" (include "trialflow.name" .) -}}
{{- $keys := (lookup "v1" "Secret" .Release.Namespace $name).data -}}
{{- if not $keys -}}
{{- $ca := genCA $name 3650 -}}
{{- $server := genSignedCert $name nil (list $name) 3650 $ca -}}
{{- $client := genSignedCert "worker" nil nil 3650 $ca -}}
{{- $keys = dict
  "ca.crt" (b64enc $ca.Cert)
  "server.crt" (b64enc $server.Cert) "server.key" (b64enc $server.Key)
  "tls.crt" (b64enc $client.Cert) "tls.key" (b64enc $client.Key) -}}
{{- end -}}
# A build's own steps can reach the builder's port, whatever a NetworkPolicy says, so it wants a client certificate.
apiVersion: v1
kind: Secret
metadata: {{- include "trialflow.metadata" $it | nindent 2 }}
data: {{ toJson $keys }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "trialflow.metadata" $it | nindent 2 }}
data:
  buildkitd.toml: {{ toJson $own.config }}
---
{{ include "trialflow.serverNetwork" (list . 1234 "builder") }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "trialflow.metadata" $it | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "trialflow.selector" $it | nindent 6 }}
  template:
    metadata:
      labels: {{- include "trialflow.labels" $it | nindent 8 }}
      annotations:
        checksum/config: {{ sha256sum $own.config }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      {{- include "trialflow.pullSecrets" . | nindent 6 }}
      containers:
        - name: buildkit
          image: {{ quote $own.image }}
          command: [buildkitd]
          args:
            - --addr=tcp://:1234
            - --config=/config/buildkitd.toml
            - --tlscacert=/keys/ca.crt
            - --tlscert=/keys/server.crt
            - --tlskey=/keys/server.key
          startupProbe:
            tcpSocket: { port: 1234 }
            periodSeconds: 1
            failureThreshold: 300
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: { privileged: true }
          resources: {{ toJson $own.resources }}
          volumeMounts:
            - { name: cache, mountPath: /var/lib/buildkit }
            - { name: tmp, mountPath: /tmp }
            - { name: config, mountPath: /config, readOnly: true }
            - { name: keys, mountPath: /keys, readOnly: true }
      volumes:
        - { name: cache, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
        - { name: config, configMap: { name: {{ $name }} } }
        - name: keys
          secret:
            secretName: {{ $name }}
            items:
              {{- range list "ca.crt" "server.crt" "server.key" }}
              - { key: {{ . }}, path: {{ . }} }
              {{- end }}
{{- end }}
