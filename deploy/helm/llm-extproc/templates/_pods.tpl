{{/* Each secret by its key in the chart's Secret: a string, a reference or null. */}}
{{- define "extproc.secrets" -}}
{{- $secrets := dict "adminToken" .Values.adminToken "upstreamApiKey" .Values.upstreamApiKey "database" .Values.database "valkey" .Values.valkey "valkeyPassword" .Values.bundledValkey.password -}}
{{- merge $secrets (include "extproc.upstreamKeys" . | fromJson) | toJson -}}
{{- end -}}

{{/* The apiKey of each pool and provider that has one, by its variable. */}}
{{- define "extproc.upstreamKeys" -}}
{{- $keys := dict -}}
{{- range $list := list "pools" "providers" }}{{ range get $.Values $list | default list }}{{ if .apiKey -}}
  {{- $_ := set $keys (include "extproc.keyVariable" (list $list .name)) .apiKey -}}
{{- end }}{{ end }}{{ end -}}
{{- toJson $keys -}}
{{- end -}}

{{/* (list "pools"|"providers" name). The digest tells `a-b` from `a.b`. */}}
{{- define "extproc.keyVariable" -}}
{{- printf "%s_%s_KEY_%s" (first . | trimSuffix "s") (regexReplaceAll "[.-]" (last .) "_") (last . | sha256sum | trunc 6) | upper -}}
{{- end -}}

{{/* (list $ key): the {name, key} of the Secret that holds one. */}}
{{- define "extproc.secretKeyRef" -}}
{{- $given := get (include "extproc.secrets" (first .) | fromJson) (last .) -}}
{{- if kindIs "map" $given -}}
{{- dict "name" $given.secretName "key" $given.key | toJson -}}
{{- else -}}
{{- dict "name" (include "extproc.name" (first .)) "key" (last .) | toJson -}}
{{- end -}}
{{- end -}}

{{/* A digest of the settings marked NEEDS_RESTART in extproc/config/schema.py. All else reloads in the running pods. */}}
{{- define "extproc.startupChecksum" -}}
{{- $config := include "extproc.config" . | fromYaml -}}
{{- $switches := list (dig "log" "level" "info" $config) (dig "ledger" "enabled" true $config) (dig "batches" "enabled" true $config) -}}
{{- list (pick $config "grpc" "tls" "tracing" "kubernetes") $switches (include "extproc.secrets" .) | toJson | sha256sum -}}
{{- end -}}

{{- define "extproc.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end -}}

{{/* What the sidecar's pod and Valkey's have in common. */}}
{{- define "extproc.podSettings" -}}
enableServiceLinks: false  # or a Service named extproc would set EXTPROC_* variables
securityContext: {{ toJson .Values.podSecurityContext }}
{{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "priorityClassName" }}
{{- with get $.Values $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end -}}
