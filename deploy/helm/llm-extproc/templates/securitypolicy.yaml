{{- $spec := deepCopy (.Values.securityPolicy | default dict) }}
{{- with (.Values.cors | default dict).origins }}
  {{- $cors := dict "allowOrigins" . "allowMethods" (list "GET" "POST" "DELETE") "allowHeaders" (list "*") "exposeHeaders" (list "*") "maxAge" "7200s" }}
  {{- $spec = merge $spec (dict "cors" $cors) }}
{{- end }}
{{- if $spec }}
{{- range $namespace, $targetRefs := include "extproc.securityTargets" $ | fromJson }}
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: SecurityPolicy
{{ include "extproc.metadata" (list $ (include "extproc.nameIn" (list $ $namespace)) $namespace) }}
spec:
  {{- merge (dict "targetRefs" $targetRefs) $spec (dict "mergeType" "StrategicMerge") | toYaml | nindent 2 }}
{{- end }}
{{- end }}
