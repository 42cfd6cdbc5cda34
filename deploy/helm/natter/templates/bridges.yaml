{{- range $name, $bridge := .Values.bridges }}
{{- /* A bridge runs others' code, so it gets the server's address but none of the replicas' credentials. */}}
{{- $nats := merge (deepCopy ($bridge.nats | default dict)) (pick $.Values.config.nats "url") }}
{{- include "natter.refuseNatsSecrets" (dict "path" (printf "bridges.%s.nats" $name) "nats" $nats) }}
{{- $config := include "natter.toml" (dict "nats" $nats) }}
{{- $suffix := print "-bridge-" $name }}
{{- $labels := printf "%s\napp.kubernetes.io/component: bridge-%s" (include "natter.releaseLabels" $) $name }}
{{- $pod := dict "root" $ "own" $bridge "labels" $labels "config" $config }}
{{- $_ := set $pod "configMap" (print (include "natter.name" $) $suffix) }}
{{- /* Launchers such as npx and uvx keep a cache in the home folder. */}}
{{- $_ := set $pod "env" (list (dict "name" "HOME" "value" "/tmp")) }}
---
apiVersion: v1
kind: ConfigMap
{{ include "natter.metadata" (dict "root" $ "suffix" $suffix) }}
data:
  natter.toml: |
    {{- $config | trim | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "natter.metadata" (dict "root" $ "suffix" $suffix) }}
spec:
  replicas: {{ dig "replicas" 1 $bridge }}
  selector:
    matchLabels:
      {{- $labels | nindent 6 }}
  # A bridge has no port to probe. One that cannot start exits, and then the old one stays.
  minReadySeconds: 15
  template:
    metadata:
      {{- include "natter.podMetadata" $pod | nindent 6 }}
    spec:
      {{- include "natter.pod" $pod | nindent 6 }}
      containers:
        - name: bridge
          image: {{ $bridge.image | default (include "natter.image" $) | quote }}
          args:
            - mcp-bridge
            - --config=/etc/natter/natter.toml
            - {{ print "--subject=" ($bridge.subject | default (print "mcp." $name)) | quote }}
            {{- with $bridge.url }}
            - {{ print "--url=" . | quote }}
            {{- end }}
            {{- range $bridge.headers }}
            - {{ print "--header=" . | quote }}
            {{- end }}
            {{- range $bridge.passEnv }}
            - {{ print "--env=" . | quote }}
            {{- end }}
            {{- range $bridge.options }}
            - {{ quote . }}
            {{- end }}
            {{- with $bridge.command }}
            - --
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- include "natter.container" $pod | nindent 10 }}
          resources:
            {{- $bridge.resources | default $.Values.bridgeResources | toYaml | nindent 12 }}
        {{- with $bridge.extraContainers }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
