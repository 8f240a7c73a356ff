{{- $data := dict -}}
{{- range $key, $value := include "extproc.secrets" . | fromJson -}}
  {{- if and $value (kindIs "string" $value) }}{{ $_ := set $data $key (b64enc $value) }}{{ end -}}
{{- end -}}
{{- if not (include "extproc.podGeneratesSecrets" .) -}}
  {{- $existing := (lookup "v1" "Secret" .Release.Namespace (include "extproc.name" .)).data | default dict -}}
  {{- range include "extproc.generatedKeys" . | fromJsonArray -}}
    {{- $_ := set $data . (get $existing . | default (randAlphaNum 40 | b64enc)) -}}
  {{- end -}}
{{- end -}}
apiVersion: v1
kind: Secret
{{ include "extproc.ownMetadata" . }}
data: {{ toJson $data }}
