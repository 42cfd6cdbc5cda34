apiVersion: v1
kind: ConfigMap
{{ include "natter.metadata" (dict "root" .) }}
data:
  natter.toml: |
    {{- include "natter.config" . | trim | nindent 4 }}
