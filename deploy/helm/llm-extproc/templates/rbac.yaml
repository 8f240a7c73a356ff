{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
{{ include "extproc.metadata" (list . (include "extproc.serviceAccount" .) .Release.Namespace) }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
{{- end }}

{{- /* Each namespace with a watched pool, and the InferencePools named there. */}}
{{- $watched := dict }}
{{- range .Values.pools }}{{ if and $.Values.rbac.create (or .selector .inferencePool) }}
{{- $namespace := .namespace | default $.Release.Namespace }}
{{- $_ := set $watched $namespace (append (get $watched $namespace | default list) .inferencePool | compact | uniq) }}
{{- end }}{{ end }}

{{- range $namespace, $inferencePools := $watched }}
{{- $name := include "extproc.nameIn" (list $ $namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "extproc.metadata" (list $ $name $namespace) }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  {{- with $inferencePools }}
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    resourceNames: {{ toJson . }}
    verbs: [list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "extproc.metadata" (list $ $name $namespace) }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ quote $name }}}
subjects:
  - kind: ServiceAccount
    name: {{ include "extproc.serviceAccount" $ | quote }}
    namespace: {{ quote $.Release.Namespace }}
{{- end }}
