{{- if and .Values.envoyExtensionPolicy.enabled (ne .Values.mode "picker") }}
{{- $before := include "extproc.processorsBefore" . | fromJsonArray }}
{{- $targets := include "extproc.inferenceTargets" . | fromJson }}
{{- range $namespace, $targetRefs := $targets }}
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyExtensionPolicy
{{ include "extproc.metadata" (list $ (include "extproc.nameIn" (list $ $namespace)) $namespace) }}
spec:
  targetRefs:
    {{- toYaml $targetRefs | nindent 4 }}
  {{- with $.Values.envoyExtensionPolicy.mergeType }}
  mergeType: {{ . }}
  {{- end }}
  extProc:
    {{- with $before }}{{ toYaml . | nindent 4 }}{{ end }}
    {{- include "extproc.processor" (list $ (not (empty (include "extproc.failsOpen" $)))) | nindent 4 }}
{{- end }}

{{- /* Each backend in another namespace than a policy that names it. */}}
{{- $backends := list (dict "name" (include "extproc.name" .) "namespace" .Release.Namespace) }}
{{- range $before }}{{ $backends = concat $backends .backendRefs }}{{ end }}
{{- $granted := dict }}
{{- range $backends }}
{{- $to := dict "group" (.group | default "") "kind" (.kind | default "Service") "name" .name }}
{{- $_ := set $granted .namespace (append (get $granted .namespace | default list) $to | uniq) }}
{{- end }}
{{- range $namespace, $to := $granted }}
{{- with without (keys $targets | sortAlpha) $namespace }}
---
apiVersion: gateway.networking.k8s.io/v1beta1
kind: ReferenceGrant
{{ include "extproc.metadata" (list $ (printf "%s-processors" (include "extproc.nameIn" (list $ $namespace))) $namespace) }}
spec:
  from:
    {{- range . }}
    - {group: gateway.envoyproxy.io, kind: EnvoyExtensionPolicy, namespace: {{ quote . }}}
    {{- end }}
  to:
    {{- toYaml $to | nindent 4 }}
{{- end }}
{{- end }}
{{- end }}
