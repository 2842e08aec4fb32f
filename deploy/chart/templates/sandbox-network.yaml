{{- if .Values.networkPolicy.enabled -}}
# Workers reach sandboxes through the API server, so a sandbox needs no ingress.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "trialflow.sandboxMetadata" (list . "deny") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "trialflow.sandboxLabels" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "trialflow.sandboxMetadata" (list . "public") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "trialflow.sandboxLabels" . | nindent 6 }}
      trialflow.network: public
  policyTypes: [Egress]
  egress:
    # To any address, since a cluster's resolver may be a pod, or a cache on each node.
    - ports:
        - { protocol: UDP, port: 53 }
        - { protocol: TCP, port: 53 }
    - to:
        - ipBlock: { cidr: 0.0.0.0/0, except: {{ toJson .Values.networkPolicy.blockedIPv4 }} }
        - ipBlock: { cidr: "::/0", except: {{ toJson .Values.networkPolicy.blockedIPv6 }} }
    {{- range .Values.networkPolicy.extraEgress }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
