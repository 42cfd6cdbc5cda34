{{/* The replicas' configuration, with an entry in `mcp` for each bridge. */}}
{{- define "natter.config" -}}
{{- $config := deepCopy .Values.config -}}
{{- $_ := required "config.llm.model: name the model to use" $config.llm.model -}}
{{- range $name, $bridge := .Values.bridges -}}
{{- $server := dict "name" $name "subject" ($bridge.subject | default (print "mcp." $name)) "timeout_s" $bridge.timeout_s -}}
{{- $_ := set $config "mcp" (append ($config.mcp | default list) $server) -}}
{{- end -}}
{{- include "natter.refuseNatsSecrets" (dict "path" "config.nats" "nats" $config.nats) -}}
{{- include "natter.refuseModelSecrets" (dict "path" "config.llm" "model" $config.llm) -}}
{{- range $name, $model := $config.models -}}
{{- include "natter.refuseModelSecrets" (dict "path" (print "config.models." $name) "model" $model) -}}
{{- end -}}
{{- include "natter.toml" $config -}}
{{- end -}}

{{- define "natter.refuseNatsSecrets" -}}
{{- range $key := list "token" "password" "nkey_seed" -}}
{{- if get $.nats $key -}}
{{- fail (printf "%s.%s would be in a ConfigMap: put NATTER_NATS__%s in one of envSecrets" $.path $key (upper $key)) -}}
{{- end -}}
{{- end -}}
{{- if contains "@" (toString .nats.url) -}}
{{- fail (printf "%s.url has a login, which would be in a ConfigMap: use envSecrets or fileSecrets" .path) -}}
{{- end -}}
{{- end -}}

{{- define "natter.refuseModelSecrets" -}}
{{- range $table := list "headers" "query" -}}
{{- range $name, $value := get $.model $table | default dict -}}
{{- if and $value (regexMatch "(?i)auth|key|token|secret|password|cookie" $name) -}}
{{- fail (printf "%s.%s.%s would be in a ConfigMap: leave it empty here, and set it from one of envSecrets" $.path $table $name) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{/* Helm's toToml writes every number of a values file as a float, and natter takes no 16.0 partitions. */}}
{{- define "natter.toml" -}}
{{- range $section, $content := . -}}
{{- $isList := kindIs "slice" $content -}}
{{- range $table := ternary $content (list $content) $isList }}
{{ printf (ternary "[[%s]]" "[%s]" $isList) (include "natter.tomlKey" $section) }}
{{- range $key, $value := $table -}}
{{- if not (kindIs "invalid" $value) }}
{{ include "natter.tomlKey" $key }} = {{ include "natter.tomlValue" $value }}
{{- end -}}
{{- end }}
{{ end -}}
{{- end -}}
{{- end -}}

{{- define "natter.tomlKey" -}}
{{- ternary . (toRawJson .) (regexMatch "^[A-Za-z0-9_-]+$" .) -}}
{{- end -}}

{{- define "natter.tomlValue" -}}
{{- $parts := list -}}
{{- if kindIs "map" . -}}
{{- range $key, $value := . -}}
{{- if not (kindIs "invalid" $value) -}}
{{- $parts = append $parts (printf "%s = %s" (include "natter.tomlKey" $key) (include "natter.tomlValue" $value)) -}}
{{- end -}}
{{- end -}}
{{- printf "{%s}" (join ", " $parts) -}}
{{- else if kindIs "slice" . -}}
{{- range . -}}
{{- $parts = append $parts (include "natter.tomlValue" .) -}}
{{- end -}}
{{- printf "[%s]" (join ", " $parts) -}}
{{- else -}}
{{- toRawJson . -}}
{{- end -}}
{{- end -}}
