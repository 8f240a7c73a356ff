{{/* What Envoy must be told. A test holds these to EnvoyRequirements, in extproc/envoy/requirements.py. */}}

{{/* A pod's statuses that Envoy retries, as JSON. A retry must not carry a prefill's spent handle. */}}
{{- define "extproc.retryStatuses" -}}
{{- $statuses := list 429 503 -}}
{{- range .Values.pools }}{{ if kindIs "map" .prefill }}{{ $statuses = list }}{{ end }}{{ end -}}
{{- $given := (.Values.routing | default dict).retryOn -}}
{{- toJson (ternary $given $statuses (kindIs "slice" $given)) -}}
{{- end -}}

{{/* The longest that a request may wait in the sidecar, in whole seconds. */}}
{{- define "extproc.longestHold" -}}
{{- $hold := ceil .Values.admission.maxWaitSeconds -}}
{{- if .Values.admission.protectCache -}}
  {{- $hold = max $hold (ceil (dig "maxCacheWaitSeconds" 60 .Values.admission)) -}}
{{- end -}}
{{- range .Values.pools }}{{ if kindIs "map" .wake -}}
  {{- $hold = max $hold (ceil (.wake.maxWaitSeconds | default 300)) -}}
{{- end }}{{ end -}}
{{- $prefill := 0 -}}
{{- range .Values.pools }}{{ if kindIs "map" .prefill -}}
  {{- $prefill = max $prefill (ceil (.prefill.leaseSeconds | default 30)) -}}
{{- end }}{{ end -}}
{{- add $hold $prefill -}}
{{- end -}}

{{- define "extproc.streamIdleTimeout" -}}
{{- $requests := .Values.requests -}}
{{- $silence := max (include "extproc.longestHold" .) (ceil ($requests.deadlineSeconds | default 0)) (ceil ($requests.firstTokenSeconds | default 0)) -}}
{{- $seconds := max 900 (add $silence 10) -}}
{{- /* A Gateway API duration has five digits at most for each unit. */ -}}
{{- .Values.backendTrafficPolicy.streamIdleTimeout | default (printf "%dm%ds" (div $seconds 60) (mod $seconds 60)) -}}
{{- end -}}

{{- define "extproc.keptFromProviders" -}}
{{- list "x-gateway-destination-endpoint" "x-extproc-pool" "x-extproc-tenant" "x-request-id"
      "x-envoy-external-address" "x-envoy-internal"
      "x-forwarded-for" "x-forwarded-host" "x-forwarded-port" "x-forwarded-proto"
      "x-forwarded-client-cert" "forwarded" "x-real-ip" "cookie" "traceparent"
      (.Values.tenantHeader | default "" | lower) | compact | uniq | toJson -}}
{{- end -}}

{{/* The lines that every BackendTrafficPolicy of ours has. */}}
{{- define "extproc.trafficLimits" -}}
{{- with .Values.backendTrafficPolicy.mergeType -}}
mergeType: {{ . }}
{{ end -}}
requestBuffer: {limit: "{{ int64 .Values.requests.maxBodyBytes }}"{{ with .Values.backendTrafficPolicy.requestBufferMode }}, mode: {{ . }}{{ end }}}
circuitBreaker: {maxConnections: 16384, maxParallelRequests: 16384, maxPendingRequests: 16384, maxParallelRetries: 16384}
{{- end -}}

{{/* (list $ failOpen): the sidecar's entry in an EnvoyExtensionPolicy. */}}
{{- define "extproc.processor" -}}
{{- $ := first . }}{{ $shadow := eq $.Values.mode "shadow" -}}
- backendRefs:
    - {name: {{ include "extproc.name" $ | quote }}, namespace: {{ quote $.Release.Namespace }}, port: 9002}
  messageTimeout: {{ add (include "extproc.longestHold" $) 10 }}s
  failOpen: {{ last . }}
  {{- if $shadow }}
  shadowMode: true
  {{- end }}
  processingMode:
    request: {body: {{ ternary "Streamed" "Buffered" $shadow }}}
    response: {body: Streamed, attributes: [upstream.address, upstream.request_attempt_count]}
  metadata: {writableNamespaces: [llm, envoy.lb]}
  backendSettings:
    circuitBreaker: {maxConnections: 16384, maxParallelRequests: 16384, maxPendingRequests: 16384}
    timeout: {tcp: {connectTimeout: 1s}}
    {{- include "extproc.replicaHealthCheck" (include "extproc.processorCheck" $ | fromYaml) | nindent 4 }}
{{- end -}}

{{/*
Envoy Gateway's gRPC check has slashes in its authority, which nghttp2 refuses. A process that hangs still takes
connections, so we then ask its API port. That is by raw bytes, since 1.10's HTTP check would speak HTTP/2 there,
and not under TLS, which Envoy would speak there too.
*/}}
{{- define "extproc.processorCheck" -}}
{{- if ne ((.Values.grpc).transport | default "") "nghttp2" -}}
{type: GRPC, grpc: {service: readiness}}
{{- else if (.Values.tls).secretName -}}
{type: TCP, tcp: {}}
{{- else -}}
type: TCP
overrides: {port: 8081}
tcp:
  send: {type: Text, text: "HEAD / HTTP/1.1\r\nhost: extproc\r\n\r\n"}
  receive: {type: Text, text: HTTP/1.1 404}
{{- end -}}
{{- end -}}

{{/* Finds a dead replica long before Kubernetes does. If none passes, Envoy tries them all. Takes the kind of check. */}}
{{- define "extproc.replicaHealthCheck" -}}
healthCheck:
  panicThreshold: 1
  active: {{ merge (dict "interval" "500ms" "timeout" "2s" "unhealthyThreshold" 1 "healthyThreshold" 1) . | toJson }}
{{- end -}}

{{/* Whether requests pass while the sidecar is down: "true" or nothing. */}}
{{- define "extproc.failsOpen" -}}
{{- $chosen := .Values.envoyExtensionPolicy.failOpen -}}
{{- if ternary $chosen (not (include "extproc.enforcing" .)) (kindIs "bool" $chosen) }}true{{ end -}}
{{- end -}}
