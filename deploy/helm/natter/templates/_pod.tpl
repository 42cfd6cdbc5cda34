{{/*
What the pods of replicas, gateways and bridges share. Each template takes `root`, and `own`: that kind's values.
*/}}

{{- define "natter.image" -}}
{{- required "image.repository: say where you pushed the image" .Values.image.repository -}}
:{{- .Values.image.tag | default .Chart.AppVersion -}}
{{- end -}}

{{/* Also takes the `labels` that select the pod, and its `config`. */}}
{{- define "natter.podMetadata" -}}
labels:
  {{- merge (fromYaml .labels) .root.Values.podLabels .root.Values.commonLabels | toYaml | nindent 2 }}
annotations:
  {{- merge (dict "checksum/config" (sha256sum .config)) .root.Values.podAnnotations | toYaml | nindent 2 }}
{{- end -}}

{{/* Also takes the name of the `configMap`. */}}
{{- define "natter.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  {{- toYaml .root.Values.podSecurityContext | nindent 2 }}
{{- with .own.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- range $key := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
{{- with get $.root.Values $key }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- with .own.initContainers }}
initContainers:
  {{- toYaml . | nindent 2 }}
{{- end }}
volumes:
  - name: config
    configMap: { name: {{ .configMap }} }
  - name: tmp
    emptyDir: { sizeLimit: 1Gi }
  {{- range $index, $secret := .own.fileSecrets }}
  - name: secret-{{ $index }}
    secret: { secretName: {{ quote $secret }}, defaultMode: 288 } {{- /* 0440 */}}
  {{- end }}
  {{- with .own.volumes }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end -}}

{{/* Also takes the chart's own `env`. */}}
{{- define "natter.container" -}}
imagePullPolicy: {{ .root.Values.image.pullPolicy }}
securityContext:
  {{- toYaml .root.Values.securityContext | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
env:
  {{- concat .env (.own.env | default list) | toYaml | nindent 2 }}
{{- with .own.envSecrets }}
envFrom:
  {{- range . }}
  - secretRef: { name: {{ quote . }} }
  {{- end }}
{{- end }}
volumeMounts:
  - { name: config, mountPath: /etc/natter, readOnly: true }
  - { name: tmp, mountPath: /tmp }
  {{- range $index, $secret := .own.fileSecrets }}
  - { name: secret-{{ $index }}, mountPath: /etc/natter-secrets/{{ $secret }}, readOnly: true }
  {{- end }}
  {{- with .own.volumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end -}}

{{/* Also takes the `labels` that select the pod. */}}
{{- define "natter.spread" -}}
{{- with .root.Values.spread.topologyKeys -}}
topologySpreadConstraints:
  {{- range . }}
  - topologyKey: {{ . }}
    maxSkew: 1
    whenUnsatisfiable: {{ $.root.Values.spread.whenUnsatisfiable }}
    matchLabelKeys: [pod-template-hash]
    labelSelector:
      matchLabels:
        {{- $.labels | nindent 8 }}
  {{- end }}
{{- end }}
{{- end -}}

{{- define "natter.probes" -}}
startupProbe:
  httpGet: { path: /healthz, port: http }
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 60
readinessProbe:
  httpGet: { path: /readyz, port: http }
  periodSeconds: 5
  timeoutSeconds: 3
livenessProbe:
  httpGet: { path: /healthz, port: http }
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
{{- end -}}
