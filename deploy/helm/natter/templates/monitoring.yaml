{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "natter.metadata" (dict "root" . "labels" .Values.serviceMonitor.labels) }}
spec:
  selector:
    matchLabels:
      {{- include "natter.releaseLabels" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      {{- range $key := list "interval" "scrapeTimeout" "relabelings" "metricRelabelings" }}
      {{- with get $.Values.serviceMonitor $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
{{- end }}

{{- if .Values.prometheusRule.enabled }}
{{- $text := .Files.Get "files/alerts.yml" | replace `job="natter"` (include "natter.series" .) }}
{{- $rules := $text | replace "docs/monitoring.md" .Values.prometheusRule.runbookUrl | fromYaml }}
{{- range required "files/alerts.yml must be a link to deploy/prometheus/alerts.yml, or a copy" $rules.groups }}
{{- range .rules }}
{{- $_ := merge .labels (dict "namespace" $.Release.Namespace "job" (include "natter.name" $)) }}
{{- end }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "natter.metadata" (dict "root" . "labels" .Values.prometheusRule.labels) }}
spec:
  {{- toYaml $rules | nindent 2 }}
{{- end }}
