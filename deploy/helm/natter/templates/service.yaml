# Only for metrics and probes: chat goes through NATS.
apiVersion: v1
kind: Service
{{ include "natter.metadata" (dict "root" .) }}
spec:
  selector:
    {{- include "natter.replicaLabels" . | nindent 4 }}
  ports:
    - { name: http, port: 9464, targetPort: http }
