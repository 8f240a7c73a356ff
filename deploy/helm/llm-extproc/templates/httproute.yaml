{{- range include "extproc.inferenceRoutes" . | fromJsonArray }}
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
    {{- range .rules }}
    {{- $backend := include "extproc.backend" (list $ .pool) | fromJson }}
    - matches:
        - path: {type: PathPrefix, value: {{ $.Values.pathPrefix | default "/" }}}
          {{- if .matched }}
          headers: [{type: Exact, name: x-extproc-pool, value: {{ quote .pool.name }}}]
          {{- end }}
      {{- if $.Values.pathPrefix }}
      filters: [{type: URLRewrite, urlRewrite: {path: {type: ReplacePrefixMatch, replacePrefixMatch: /}}}]
      {{- end }}
      backendRefs:
        {{- range $backend.ports }}
        - {name: {{ quote $backend.name }}, namespace: {{ quote $backend.namespace }}, port: {{ int . }}}
        {{- end }}
      timeouts: {request: 0s}  # the default, 15 s, cuts a live stream
    {{- end }}
{{- end }}

{{- /* What the sidecar answers itself has a route of its own, so that uploads pass by the request buffer and ext_proc. */}}
{{- range include "extproc.batchRoutes" . | fromJsonArray }}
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
    {{- $prefix := $.Values.pathPrefix | default "" }}
    {{- $matches := list }}
    {{- range .prefixes }}{{ $matches = append $matches (dict "path" (dict "type" "PathPrefix" "value" (print $prefix .))) }}{{ end }}
    {{- /* The sidecar answers 426, which makes Codex turn to HTTP. */}}
    {{- $upgrade := dict "type" "Exact" "name" "upgrade" "value" "websocket" }}
    {{- $matches = append $matches (dict "path" (dict "type" "Exact" "value" (print $prefix "/v1/responses")) "method" "GET" "headers" (list $upgrade)) }}
    {{- /* A rule that rewrites its path may have only one match. */}}
    {{- range chunk (ternary 1 (len $matches) (ne $prefix "")) $matches }}
    - matches: {{ toJson . }}
      {{- if $prefix }}
      {{- $path := (first .).path }}
      {{- $kind := ternary "FullPath" "PrefixMatch" (eq $path.type "Exact") }}
      filters:
        - type: URLRewrite
          urlRewrite: {path: {type: Replace{{ $kind }}, replace{{ $kind }}: {{ trimPrefix $prefix $path.value }}}}
      {{- end }}
      backendRefs:
        - {name: {{ include "extproc.name" $ | quote }}, port: 8081}
      timeouts: {request: 0s}
    {{- end }}
{{- end }}
