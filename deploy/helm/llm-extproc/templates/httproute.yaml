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
        - path: {type: PathPrefix, value: /}
          {{- if .matched }}
          headers: [{type: Exact, name: x-extproc-pool, value: {{ quote .pool.name }}}]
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
    - matches:
        {{- range .prefixes }}
        - path: {type: PathPrefix, value: {{ . }}}
        {{- end }}
        # The sidecar answers 426, which makes Codex turn to HTTP.
        - path: {type: Exact, value: /v1/responses}
          method: GET
          headers: [{type: Exact, name: upgrade, value: websocket}]
      backendRefs:
        - {name: {{ include "extproc.name" $ | quote }}, port: 8081}
      timeouts: {request: 0s}
{{- end }}
