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

{{/* A digest of the settings marked NEEDS_RESTART in extproc/config. All else reloads in the running pods. */}}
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

{{- define "extproc.image" -}}
{{- $image := .Values.image -}}
{{- printf "%s:%s" $image.repository ($image.tag | default .Chart.AppVersion) }}{{ with $image.digest }}@{{ . }}{{ end -}}
{{- end -}}

{{/* The user's affinity, with our own preference added. */}}
{{- define "extproc.affinity" -}}
{{- $affinity := deepCopy (.Values.affinity | default dict) -}}
{{- /* Replicas keep apart. But on a volume, a new pod can start while the old one drains only on the same node. */ -}}
{{- $kind := ternary "podAffinity" "podAntiAffinity" (not (empty (include "extproc.usesVolume" .))) -}}
{{- $term := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" (include "extproc.sidecarLabels" . | fromYaml)) -}}
{{- /* Never a requirement: a pod that is being evicted would then keep its successor from every other node. */ -}}
{{- $preferred := "preferredDuringSchedulingIgnoredDuringExecution" -}}
{{- $terms := append (dig $kind $preferred list $affinity) (dict "weight" 100 "podAffinityTerm" $term) -}}
{{- mergeOverwrite $affinity (dict $kind (dict $preferred $terms)) | toJson -}}
{{- end -}}

{{/* (list $ own): what the sidecar's pod and Valkey's have in common. A key of `own` replaces the top-level one. */}}
{{- define "extproc.podSettings" -}}
{{- $ := first . }}{{ $own := last . -}}
enableServiceLinks: false  # or a Service named extproc would set EXTPROC_* variables
securityContext: {{ toJson $.Values.podSecurityContext }}
{{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "priorityClassName" }}
{{- with dig $key (get $.Values $key) $own }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end -}}
