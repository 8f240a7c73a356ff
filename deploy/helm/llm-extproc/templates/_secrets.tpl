{{/* The secrets that nobody gave us. A render must never change one that is in use. */}}

{{- define "extproc.generatedKeys" -}}
{{- $keys := list -}}
{{- if not .Values.adminToken }}{{ $keys = append $keys "adminToken" }}{{ end -}}
{{- if and (include "extproc.bundlesValkey" .) (not .Values.bundledValkey.password) }}{{ $keys = append $keys "valkeyPassword" }}{{ end -}}
{{- toJson $keys -}}
{{- end -}}

{{/* Whether there are such secrets but no cluster to look them up in, as under `helm template` and Argo CD. */}}
{{- define "extproc.generatesBlind" -}}
{{- if include "extproc.generatedKeys" . | fromJsonArray -}}
  {{- /* With a cluster even an empty list has fields. Helm keeps its releases in Secrets, so it may list them. */ -}}
  {{- if not (or (lookup "v1" "Secret" .Release.Namespace (include "extproc.name" .)) (lookup "v1" "Secret" .Release.Namespace "")) }}true{{ end -}}
{{- end -}}
{{- end -}}

{{/* Then the render leaves them out, and the first pod makes them. That needs our Role. */}}
{{- define "extproc.podGeneratesSecrets" -}}
{{- if and .Values.rbac.create (include "extproc.generatesBlind" .) }}true{{ end -}}
{{- end -}}

{{/* (list $ key): a random value that is the same throughout one render. */}}
{{- define "extproc.randomSecret" -}}
{{- $ := first . -}}
{{- $_ := merge $.Values (dict "randomSecrets" (dict (last .) (randAlphaNum 40))) -}}
{{- get $.Values.randomSecrets (last .) -}}
{{- end -}}

{{/* A pod's annotation. Blind and without our Role, each render makes new secrets, so all their users restart. */}}
{{- define "extproc.randomSecretsChecksum" -}}
{{- if and (not .Values.rbac.create) (include "extproc.generatesBlind" .) -}}
checksum/generated-secrets: {{ include "extproc.randomSecret" (list . "valkeyPassword") | sha256sum | quote }}
{{- end -}}
{{- end -}}
