{{- /* Each provider as a Service over a DNS name, which unlike a Backend needs no switch in Envoy Gateway. */}}
{{- $routes := include "extproc.providerRoutes" . | fromJsonArray }}
{{- if $routes }}
{{- $shared := printf "%s-providers" (include "extproc.name" .) }}
{{- $targetRefs := list }}
{{- range $routes }}
{{- $targetRefs = append $targetRefs (dict "group" "gateway.networking.k8s.io" "kind" "HTTPRoute" "name" .name) }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
{{ include "extproc.metadata" (list $ .name $.Release.Namespace $.Values.httpRoute.annotations) }}
spec:
  parentRefs: [{{ include "extproc.parentRef" $ }}]
  {{- with .hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - matches:
        - path: {type: PathPrefix, value: {{ $.Values.pathPrefix | default "/" }}}
          headers: [{type: Exact, name: x-extproc-pool, value: provider/{{ .backend.provider }}}]
      filters:
        - type: RequestHeaderModifier
          requestHeaderModifier: {remove: {{ include "extproc.keptFromProviders" $ }}}
        - type: URLRewrite
          urlRewrite:
            hostname: {{ quote .backend.host }}
            {{- if $.Values.pathPrefix }}
            path: {type: ReplacePrefixMatch, replacePrefixMatch: /}
            {{- end }}
        - type: ExtensionRef
          extensionRef: {group: gateway.envoyproxy.io, kind: HTTPRouteFilter, name: {{ quote $shared }}}
      backendRefs:
        - {name: {{ quote .backend.name }}, port: 443}
      timeouts: {request: 0s}
{{- end }}

{{- range .Values.providers }}
{{- $backend := include "extproc.providerBackend" (list $ .) | fromJson }}
{{- $metadata := include "extproc.metadata" (list $ $backend.name $.Release.Namespace) }}
---
apiVersion: v1
kind: Service
{{ $metadata }}
spec:
  ports:
    - {name: https, port: 443}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
{{ $metadata }}
    {{- include "extproc.sliceLabels" $backend.name | nindent 4 }}
addressType: FQDN
ports:
  - {name: https, protocol: TCP, port: {{ $backend.port }}}
endpoints:
  - addresses: [{{ quote $backend.host }}]
    conditions: {ready: true}
---
apiVersion: gateway.networking.k8s.io/v1
kind: BackendTLSPolicy
{{ $metadata }}
spec:
  targetRefs:
    - {group: "", kind: Service, name: {{ quote $backend.name }}}
  validation:
    hostname: {{ quote $backend.host }}
    {{- with .caConfigMap }}
    caCertificateRefs:
      - {group: "", kind: ConfigMap, name: {{ quote . }}}
    {{- else }}
    wellKnownCACertificates: System
    {{- end }}
{{- end }}

{{- $metadata := include "extproc.metadata" (list . $shared .Release.Namespace) }}
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: HTTPRouteFilter
{{ $metadata }}
spec:
  urlRewrite: {appendXForwardedHost: false}  # or rewriting the host would tell the provider ours
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: BackendTrafficPolicy
{{ $metadata }}
spec:
  targetRefs:
    {{- toYaml $targetRefs | nindent 4 }}
  {{- include "extproc.trafficLimits" . | nindent 2 }}
  routingType: Endpoint
  timeout:
    tcp: {connectTimeout: 5s}
    http: {streamIdleTimeout: {{ include "extproc.streamIdleTimeout" . }}, connectionIdleTimeout: 50s}
  retry:
    numRetries: 2
    retryOn: {triggers: [connect-failure, reset-before-request]}  # only what cannot have been billed
---
# A request starts on these routes only if its client set our pool header, and the Gateway did not strip it.
# It then meets the sidecar, which replaces the header, or is refused.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyExtensionPolicy
{{ $metadata }}
spec:
  targetRefs:
    {{- toYaml $targetRefs | nindent 4 }}
  {{- with .Values.envoyExtensionPolicy.mergeType }}
  mergeType: {{ . }}
  {{- end }}
  extProc:
    {{- with include "extproc.processorsBefore" . | fromJsonArray }}{{ toYaml . | nindent 4 }}{{ end }}
    {{- include "extproc.processor" (list . false) | nindent 4 }}
{{- end }}
