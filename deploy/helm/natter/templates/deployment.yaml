{{- $labels := include "natter.replicaLabels" . -}}
{{- $pod := dict "root" . "own" .Values "labels" $labels "config" (include "natter.config" .) -}}
{{- $_ := set $pod "configMap" (include "natter.name" .) -}}
{{- /* With no host, it listens on IPv6 too. */ -}}
{{- $_ := set $pod "env" (list (dict "name" "NATTER_HTTP__LISTEN" "value" ":9464")) -}}
{{- range .Values.env -}}
{{- if has .name (list "NATTER_AGENT__DRAIN_TIMEOUT_S" "NATTER_NATS__PARTITIONS") -}}
{{- fail (printf "env: set %s under config, where the chart reads it" .name) -}}
{{- end -}}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
{{ include "natter.metadata" (dict "root" .) }}
spec:
  {{- if eq .Values.autoscaling.kind "none" }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  # A new replica has its share of the partitions before the next old one drains.
  minReadySeconds: 5
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels:
      {{- $labels | nindent 6 }}
  template:
    metadata:
      {{- include "natter.podMetadata" $pod | nindent 6 }}
    spec:
      {{- include "natter.pod" $pod | nindent 6 }}
      terminationGracePeriodSeconds: {{ .Values.config.agent.drain_timeout_s | ceil | int | add 5 }}
      {{- include "natter.spread" $pod | nindent 6 }}
      containers:
        - name: natter
          image: {{ include "natter.image" . | quote }}
          args: [serve, --config, /etc/natter/natter.toml]
          {{- include "natter.container" $pod | nindent 10 }}
          ports:
            - { name: http, containerPort: 9464 }
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          {{- include "natter.probes" . | nindent 10 }}
        {{- with .Values.extraContainers }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
