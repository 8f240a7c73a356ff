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
  {{- include "extproc.trafficLimits" $ | nindent 2 }}
  timeout:
    http:
      streamIdleTimeout: {{ include "extproc.streamIdleTimeout" $ }}
      connectionIdleTimeout: 4s  # vLLM closes idle connections at 5 s
  {{- if eq $mode "steer" }}
    tcp: {connectTimeout: 1s}
  routingType: Endpoint  # through a Service's own address, a pick means nothing
  loadBalancer:
    type: LeastRequest
    endpointOverride:
      extractFrom: [{header: x-gateway-destination-endpoint}]
  {{- if include "extproc.wakes" $ }}
  healthCheck: {panicThreshold: 0}  # or with no ready pod, Envoy would dial a waking pool's placeholder
  {{- end }}
  retry:
    numRetries: 2
    retryOn:
      {{- with include "extproc.retryStatuses" $ | fromJsonArray }}
      triggers: [connect-failure, reset-before-request, retriable-status-codes]
      httpStatusCodes: {{ toJson . }}
      {{- else }}
      triggers: [connect-failure, reset-before-request]
      {{- end }}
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

{{- $apiRoutes := include "extproc.batchRoutes" . | fromJsonArray }}
{{- if and $settings.enabled $apiRoutes (include "extproc.severalReplicas" .) (ne $mode "picker") }}
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: BackendTrafficPolicy
{{ include "extproc.metadata" (list . (printf "%s-batches" (include "extproc.name" .)) .Release.Namespace) }}
spec:
  targetRefs:
    {{- range $apiRoutes }}
    - {group: gateway.networking.k8s.io, kind: HTTPRoute, name: {{ quote .name }}}
    {{- end }}
  {{- with $settings.mergeType }}
  mergeType: {{ . }}
  {{- end }}
  {{- /* The API port has no page at its root, and any answer shows life. */}}
  {{- include "extproc.replicaHealthCheck" (dict "type" "HTTP" "http" (dict "hostname" "extproc" "path" "/" "expectedStatuses" (list 404))) | nindent 2 }}
{{- end }}
