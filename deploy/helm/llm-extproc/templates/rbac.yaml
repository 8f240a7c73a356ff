{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
{{ include "extproc.metadata" (list . (include "extproc.serviceAccount" .) .Release.Namespace .Values.serviceAccount.annotations) }}
{{- end }}

{{- /* Each namespace with a watched pool, and the InferencePools named there. */}}
{{- $watched := dict }}
{{- range .Values.pools }}{{ if or .selector .inferencePool (.prefill | default dict).selector }}
{{- $namespace := .namespace | default $.Release.Namespace }}
{{- $_ := set $watched $namespace (append (get $watched $namespace | default list) .inferencePool | compact | uniq) }}
{{- end }}{{ end }}

{{- range $namespace := ternary (append (keys $watched) .Release.Namespace | uniq | sortAlpha) list .Values.rbac.create }}
{{- $name := include "extproc.nameIn" (list $ $namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "extproc.metadata" (list $ $name $namespace) }}
rules:
  {{- if hasKey $watched $namespace }}
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  {{- end }}
  {{- with get $watched $namespace }}
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    resourceNames: {{ toJson . }}
    verbs: [list, watch]
  {{- end }}
  {{- if eq $namespace $.Release.Namespace }}
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ quote $name }}]
    verbs: [list, watch]
  {{- if include "extproc.podGeneratesSecrets" $ }}
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ quote $name }}]
    verbs: [get, patch]
  {{- end }}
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
