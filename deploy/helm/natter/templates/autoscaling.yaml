{{- define "natter.scalingBehavior" -}}
# Each change moves partitions, and their sessions are loaded again.
scaleDown:
  stabilizationWindowSeconds: 300
  policies:
    - { type: Pods, value: 1, periodSeconds: 60 }
{{- end -}}

{{- with .Values.autoscaling -}}
{{- if ne .kind "none" -}}
{{- $partitions := int $.Values.config.nats.partitions -}}
{{- if gt (int .maxReplicas) $partitions -}}
{{- fail (printf "autoscaling.maxReplicas is above config.nats.partitions (%d): the rest would have no senders" $partitions) -}}
{{- end -}}
{{- if gt (int .minReplicas) (int .maxReplicas) -}}
{{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas" -}}
{{- end -}}
{{- end -}}

{{- if eq .kind "hpa" -}}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
{{ include "natter.metadata" (dict "root" $) }}
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: {{ include "natter.name" $ }} }
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  behavior:
    {{- include "natter.scalingBehavior" . | nindent 4 }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: { type: AverageValue, averageValue: {{ quote .cpu }} }

{{- else if eq .kind "keda" -}}
{{- $series := include "natter.series" $ -}}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
{{ include "natter.metadata" (dict "root" $) }}
spec:
  scaleTargetRef: { name: {{ include "natter.name" $ }} }
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        {{- include "natter.scalingBehavior" . | nindent 8 }}
  triggers:
    # Not KEDA's JetStream scaler, which follows one consumer: natter's get a new name with each owner.
    # Replicas take thousands of inputs before any is left in the backlog, so what they have taken counts too.
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "autoscaling.prometheusUrl: KEDA reads the backlog from Prometheus" .prometheusUrl | quote }}
        query: {{ printf "max(natter_backlog{%s} >= 0) + sum(natter_sessions_busy{%s})" $series $series | quote }}
        threshold: {{ int .work | quote }}
        # No data is not the same as no work.
        ignoreNullValues: "false"
        {{- with .prometheusMetadata }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .authenticationRef }}
      authenticationRef:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    - type: cpu
      metricType: AverageValue
      metadata:
        value: {{ quote .cpu }}
{{- end -}}
{{- end }}
