{{/* Short enough to take a suffix and stay a Service's name. */}}
{{- define "extproc.name" -}}
{{- $name := ternary .Release.Name (printf "%s-extproc" .Release.Name) (contains "extproc" .Release.Name) -}}
{{- include "extproc.dnsLabel" (list (.Values.fullnameOverride | default $name) 50) -}}
{{- end -}}

{{/* (list text length): the text if it is a DNS label that fits, else a likeness with a hash. */}}
{{- define "extproc.dnsLabel" -}}
{{- $text := first . -}}
{{- if and (regexMatch "^[a-z]([a-z0-9-]*[a-z0-9])?$" $text) (le (len $text) (last .)) -}}
{{- $text -}}
{{- else -}}
{{- $likeness := regexReplaceAll "^[^a-z]" (regexReplaceAll "[^a-z0-9]" (lower $text) "-") "x" -}}
{{- printf "%s-%s" (trunc (int (sub (last .) 7)) $likeness) (sha256sum $text | trunc 6) -}}
{{- end -}}
{{- end -}}

{{/* (list $ namespace): outside the release's namespace, another release may have the same name. */}}
{{- define "extproc.nameIn" -}}
{{- $ := first . -}}
{{- if ne (last .) $.Release.Namespace }}{{ $.Release.Namespace }}-{{ end }}{{ include "extproc.name" $ -}}
{{- end -}}

{{- define "extproc.gatewayNamespace" -}}
{{- .Values.gateway.namespace | default .Release.Namespace -}}
{{- end -}}

{{- define "extproc.serviceAccount" -}}
{{- .Values.serviceAccount.name | default (include "extproc.name" .) -}}
{{- end -}}

{{/* No version among these, so that an upgrade leaves routes and policies as they are. */}}
{{- define "extproc.labels" -}}
app.kubernetes.io/name: llm-extproc
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "extproc.sidecarLabels" -}}
{{ include "extproc.labels" . }}
app.kubernetes.io/component: sidecar
{{- end -}}

{{- define "extproc.valkeyLabels" -}}
{{ include "extproc.labels" . }}
app.kubernetes.io/component: valkey
{{- end -}}

{{- define "extproc.envoyPodLabels" -}}
{{- with .Values.gateway.envoyPodLabels -}}
{{ toYaml . }}
{{- else -}}
gateway.envoyproxy.io/owning-gateway-name: {{ .Values.gateway.name | quote }}
gateway.envoyproxy.io/owning-gateway-namespace: {{ include "extproc.gatewayNamespace" . | quote }}
{{- end -}}
{{- end -}}

{{/* What ties an EndpointSlice of ours to the Service of this name. */}}
{{- define "extproc.sliceLabels" -}}
kubernetes.io/service-name: {{ quote . }}
endpointslice.kubernetes.io/managed-by: llm-extproc
{{- end -}}

{{/* (list $ name namespace [annotations]): an object's metadata. It ends with the labels, so a caller can add some. */}}
{{- define "extproc.metadata" -}}
{{- $ := first . -}}
metadata:
  name: {{ index . 1 | quote }}
  namespace: {{ index . 2 | quote }}
  {{- with merge dict (slice . 3 | first | default dict) ($.Values.commonAnnotations | default dict) }}
  annotations: {{ toJson . }}
  {{- end }}
  labels:
    {{- /* The component is left to the caller, since selectors tell our Services apart by it. */}}
    {{- omit ($.Values.commonLabels | default dict) "app.kubernetes.io/component" | merge (include "extproc.labels" $ | fromYaml) | toYaml | nindent 4 }}
{{- end -}}

{{/* The same, for the release's own name and namespace. */}}
{{- define "extproc.ownMetadata" -}}
{{- include "extproc.metadata" (list . (include "extproc.name" .) .Release.Namespace) -}}
{{- end -}}
