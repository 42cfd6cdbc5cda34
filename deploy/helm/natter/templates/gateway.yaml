{{- if .Values.gateway.enabled }}
{{- $own := .Values.gateway }}
{{- range $key := list "jwks_url" "issuer" "audience" }}
{{- $_ := required (printf "gateway.config.%s: the gateway needs a login provider" $key) (get $own.config $key) }}
{{- end }}
{{- /* It faces the internet, so it gets none of the replicas' credentials. */}}
{{- $nats := merge (deepCopy $own.nats) (pick .Values.config.nats "url" "prefix" "jetstream_domain") }}
{{- include "natter.refuseNatsSecrets" (dict "path" "gateway.nats" "nats" $nats) }}
{{- $settings := merge (dict "listen" ":8080" "metrics_listen" ":9464") $own.config }}
{{- $sections := merge (dict "nats" $nats "gateway" $settings) (pick .Values.config "limits" "log" "tracing") }}
{{- $config := include "natter.toml" $sections }}
{{- $name := print (include "natter.name" .) "-gateway" }}
{{- $metadata := include "natter.metadata" (dict "root" . "suffix" "-gateway") }}
{{- $labels := printf "%s\napp.kubernetes.io/component: gateway" (include "natter.releaseLabels" .) }}
{{- $pod := dict "root" . "own" $own "labels" $labels "config" $config "configMap" $name "env" list }}
---
apiVersion: v1
kind: ConfigMap
{{ $metadata }}
data:
  natter.toml: |
    {{- $config | trim | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
{{ $metadata }}
spec:
  replicas: {{ $own.replicas }}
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
      terminationGracePeriodSeconds: {{ $own.config.shutdown_s | ceil | int | add 10 }}
      {{- include "natter.spread" $pod | nindent 6 }}
      containers:
        - name: gateway
          image: {{ include "natter.image" . | quote }}
          args: [gateway, --config, /etc/natter/natter.toml]
          {{- include "natter.container" $pod | nindent 10 }}
          ports:
            - { name: web, containerPort: 8080 }
            - { name: http, containerPort: 9464 }
          resources:
            {{- toYaml $own.resources | nindent 12 }}
          {{- include "natter.probes" . | nindent 10 }}
          # The port stays open until the Ingress has heard that this pod is going.
          lifecycle:
            preStop:
              exec: { command: [sleep, "5"] }
        {{- with $own.extraContainers }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
---
apiVersion: v1
kind: Service
{{ $metadata }}
spec:
  selector:
    {{- $labels | nindent 4 }}
  ports:
    - { name: web, port: 8080, targetPort: web }
    - { name: http, port: 9464, targetPort: http }
{{- if .Values.podDisruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ $metadata }}
spec:
  maxUnavailable: {{ .Values.podDisruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- $labels | nindent 6 }}
{{- end }}
{{- if and .Values.networkPolicy.enabled .Values.networkPolicy.gatewayFrom }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ $metadata }}
spec:
  podSelector:
    matchLabels:
      {{- $labels | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: 8080 }]
      from:
        {{- toYaml .Values.networkPolicy.gatewayFrom | nindent 8 }}
{{- end }}
{{- if $own.ingress.enabled }}
{{- $host := required "gateway.ingress.host: name the host that users connect to" $own.ingress.host }}
{{- $ingress := fromYaml $metadata }}
{{- $_ := merge $ingress.metadata (dict "annotations" dict) }}
{{- $_ := mergeOverwrite $ingress.metadata.annotations $own.ingress.annotations }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
{{ toYaml $ingress }}
spec:
  {{- with $own.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $own.ingress.tlsSecret }}
  tls:
    - { hosts: [{{ quote $host }}], secretName: {{ quote . }} }
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: { name: {{ $name }}, port: { name: web } }
{{- end }}
{{- end }}
