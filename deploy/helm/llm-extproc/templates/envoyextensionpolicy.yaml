{{- if .Values.envoyExtensionPolicy.enabled }}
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
    {{- with $.Values.envoyExtensionPolicy.extProcBefore }}{{ toYaml . | nindent 4 }}{{ end }}
    - backendRefs:
        - {name: {{ include "extproc.name" $ | quote }}, namespace: {{ quote $.Release.Namespace }}, port: 9002}
      messageTimeout: {{ add (ceil $.Values.admission.maxWaitSeconds) 10 }}s
      failOpen: {{ not (include "extproc.enforcing" $) }}
      {{- if eq $.Values.mode "shadow" }}
      shadowMode: true
      processingMode:
        request: {body: Streamed}
        response: {body: Streamed, attributes: [upstream.address]}
      {{- else }}
      processingMode:
        allowModeOverride: true
        request: {body: Buffered}
        response: {body: Streamed, attributes: [upstream.address]}
      {{- end }}
      metadata: {writableNamespaces: [llm, envoy.lb]}
      backendSettings:
        circuitBreaker: {maxConnections: 16384, maxParallelRequests: 16384, maxPendingRequests: 16384}
        timeout: {tcp: {connectTimeout: 1s}}
{{- end }}

{{- range $namespace := without (keys $targets | sortAlpha) .Release.Namespace }}
---
apiVersion: gateway.networking.k8s.io/v1beta1
kind: ReferenceGrant
{{ include "extproc.metadata" (list $ (printf "%s-from-%s" (include "extproc.name" $) $namespace) $.Release.Namespace) }}
spec:
  from:
    - {group: gateway.envoyproxy.io, kind: EnvoyExtensionPolicy, namespace: {{ quote $namespace }}}
  to:
    - {group: "", kind: Service, name: {{ include "extproc.name" $ | quote }}}
{{- end }}
{{- end }}
