{{- define "natter.name" -}}
{{- $name := .Values.nameOverride | default .Chart.Name -}}
{{- .Values.fullnameOverride | default (ternary .Release.Name (printf "%s-%s" .Release.Name $name) (contains $name .Release.Name)) -}}
{{- end -}}

{{- define "natter.releaseLabels" -}}
app.kubernetes.io/name: {{ .Values.nameOverride | default .Chart.Name | quote }}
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
    {{- $own := include "natter.releaseLabels" .root | fromYaml }}
    {{- $usual := dict "app.kubernetes.io/version" .root.Chart.AppVersion "app.kubernetes.io/managed-by" .root.Release.Service }}
    {{- merge $own $usual (.labels | default dict) .root.Values.commonLabels | toYaml | nindent 4 }}
  {{- with .root.Values.commonAnnotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end -}}

{{/* This release's series. The Prometheus operator names a job after its Service. */}}
{{- define "natter.series" -}}
job="{{ include "natter.name" . }}", namespace="{{ .Release.Namespace }}"
{{- end -}}
