{{- if .Values.networkPolicy.enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "natter.metadata" (dict "root" .) }}
spec:
  podSelector:
    matchLabels:
      {{- include "natter.releaseLabels" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  {{- /* A rule with an empty `from` would let everyone in. */}}
  {{- with .Values.networkPolicy.metricsFrom }}
  ingress:
    - ports: [{ port: 9464 }]
      from:
        {{- toYaml . | nindent 8 }}
  {{- end }}
  egress:
    - ports: [{ port: 53, protocol: UDP }, { port: 53, protocol: TCP }]
    {{- with .Values.networkPolicy.egress }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
