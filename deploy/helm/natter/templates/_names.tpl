{{- define "natter.name" -}}
{{- ternary .Release.Name (printf "%s-natter" .Release.Name) (contains "natter" .Release.Name) -}}
{{- end -}}

{{- define "natter.releaseLabels" -}}
app.kubernetes.io/name: natter
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "natter.replicaLabels" -}}
{{ include "natter.releaseLabels" . }}
app.kubernetes.io/component: replica
{{- end -}}

{{/* Takes `root`, and optionally a `suffix` for the name and more `labels`. */}}
{{- define "natter.metadata" -}}
metadata:
  name: {{ include "natter.name" .root }}{{ .suffix }}
  namespace: {{ .root.Release.Namespace | quote }}
  labels:
    {{- include "natter.releaseLabels" .root | nindent 4 }}
    app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
    app.kubernetes.io/managed-by: {{ .root.Release.Service }}
    {{- with .labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end -}}

{{/* This release's series. The Prometheus operator names a job after its Service. */}}
{{- define "natter.series" -}}
job="{{ include "natter.name" . }}", namespace="{{ .Release.Namespace }}"
{{- end -}}
