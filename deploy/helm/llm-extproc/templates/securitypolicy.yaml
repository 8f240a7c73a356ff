{{- with .Values.securityPolicy }}
{{- range $namespace, $targetRefs := include "extproc.securityTargets" $ | fromJson }}
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: SecurityPolicy
{{ include "extproc.metadata" (list $ (include "extproc.nameIn" (list $ $namespace)) $namespace) }}
spec:
  {{- merge (dict "targetRefs" $targetRefs) $.Values.securityPolicy (dict "mergeType" "StrategicMerge") | toYaml | nindent 2 }}
{{- end }}
{{- end }}
