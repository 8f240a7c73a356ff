{{- $existing := (lookup "v1" "Secret" .Release.Namespace (include "extproc.name" .)).data | default dict -}}
{{- $generated := dict "adminToken" (not .Values.adminToken) "valkeyPassword" (and (include "extproc.bundlesValkey" .) (not .Values.bundledValkey.password)) -}}
apiVersion: v1
kind: Secret
{{ include "extproc.ownMetadata" . }}
data:
  {{- range $key, $value := include "extproc.secrets" . | fromJson }}
  {{- if get $generated $key }}
  {{ $key }}: {{ get $existing $key | default (randAlphaNum 40 | b64enc) | quote }}
  {{- else if and $value (kindIs "string" $value) }}
  {{ $key }}: {{ b64enc $value | quote }}
  {{- end }}
  {{- end }}
