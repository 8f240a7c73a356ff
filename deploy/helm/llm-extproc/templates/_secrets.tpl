{{/* The secrets that nobody gave us. A render must never change one that is in use. */}}

{{- define "extproc.generatedKeys" -}}
{{- $keys := list -}}
{{- if not .Values.adminToken }}{{ $keys = append $keys "adminToken" }}{{ end -}}
{{- if and (include "extproc.bundlesValkey" .) (not .Values.bundledValkey.password) }}{{ $keys = append $keys "valkeyPassword" }}{{ end -}}
{{- toJson $keys -}}
{{- end -}}

{{/*
Whether there are such secrets but no cluster to look them up in, as under `helm template` and Argo CD.
The render then leaves them out, and the first pod makes them.
*/}}
{{- define "extproc.podGeneratesSecrets" -}}
{{- if include "extproc.generatedKeys" . | fromJsonArray -}}
  {{- /* With a cluster even an empty list has fields. Helm keeps its releases in Secrets, so it may list them. */ -}}
  {{- if not (or (lookup "v1" "Secret" .Release.Namespace (include "extproc.name" .)) (lookup "v1" "Secret" .Release.Namespace "")) }}true{{ end -}}
{{- end -}}
{{- end -}}
