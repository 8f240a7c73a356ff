{{- $mode := include "extproc.mode" . }}
{{- $settings := .Values.backendTrafficPolicy }}
{{- if and $settings.enabled (ne $mode "shadow") }}
{{- range $namespace, $targetRefs := include "extproc.inferenceTargets" . | fromJson }}
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: BackendTrafficPolicy
{{ include "extproc.metadata" (list $ (include "extproc.nameIn" (list $ $namespace)) $namespace) }}
spec:
  targetRefs:
    {{- toYaml $targetRefs | nindent 4 }}
  {{- with $settings.mergeType }}
  mergeType: {{ . }}
  {{- end }}
  requestBuffer: {limit: "{{ int64 $.Values.requests.maxBodyBytes }}"}
  circuitBreaker: {maxConnections: 16384, maxParallelRequests: 16384, maxPendingRequests: 16384, maxParallelRetries: 16384}
  timeout:
    http: {streamIdleTimeout: {{ $settings.streamIdleTimeout }}}
  {{- if eq $mode "steer" }}
    tcp: {connectTimeout: 1s}
  loadBalancer:
    type: LeastRequest
    endpointOverride:
      extractFrom: [{header: x-gateway-destination-endpoint}]
  retry:
    numRetries: 2
    retryOn:
      triggers: [connect-failure, reset-before-request, retriable-status-codes]
      httpStatusCodes: [503]
  {{- end }}
  {{- with $.Values.tokenRateLimit }}{{ if .enabled }}
  rateLimit:
    global:
      rules:
        - clientSelectors: [{headers: [{name: x-extproc-tenant, type: Distinct}]}]
          shared: true  # one count for a tenant, not one for each pool's rule
          limit: {requests: {{ int64 .tokens }}, unit: {{ .unit }}}
          cost:
            request: {from: Number, number: 0}
            response: {from: Metadata, metadata: {namespace: llm, key: total_tokens}}
  {{- end }}{{ end }}
{{- end }}
{{- end }}
