{{/* The Service of a server that the chart runs, and who may reach it. Takes the root, a port and a component. */}}
{{- define "trialflow.serverNetwork" -}}
{{- $root := first . -}}
{{- $port := index . 1 -}}
{{- $it := list $root (last .) -}}
apiVersion: v1
kind: Service
metadata: {{- include "trialflow.metadata" $it | nindent 2 }}
spec:
  selector: {{- include "trialflow.selector" $it | nindent 4 }}
  ports:
    - { name: tcp, port: {{ $port }} }
{{- if $root.Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "trialflow.metadata" $it | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "trialflow.selector" $it | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: {{ $port }}
      from:
        {{- range list "gateway" "worker" }}
        - podSelector:
            matchLabels: {{- include "trialflow.selector" (list $root .) | nindent 14 }}
        {{- end }}
{{- end }}
{{- end -}}
