{{- include "extproc.check" . -}}
apiVersion: v1
kind: ConfigMap
{{ include "extproc.ownMetadata" . }}
data:
  config.yaml: |
    {{- include "extproc.config" . | nindent 4 }}
