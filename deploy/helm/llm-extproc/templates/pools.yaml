{{- /* Envoy sends only to addresses that it knows, so each pool needs a Service over all that we may name. */}}
{{- if include "extproc.inferenceRoutes" . | fromJsonArray }}
{{- $granted := dict }}
{{- range $pool := .Values.pools }}
{{- $backend := include "extproc.backend" (list $ $pool) | fromJson }}
{{- if ne $backend.namespace $.Release.Namespace }}
{{- $service := dict "group" "" "kind" "Service" "name" $backend.name }}
{{- $_ := set $granted $backend.namespace (append (get $granted $backend.namespace | default list) $service | uniq) }}
{{- end }}
{{- if kindIs "map" $pool.wake }}
---
# Envoy Gateway turns the rule of an empty Service into a fixed 503, and a waiting request keeps the rules that
# it came under. This endpoint keeps the rule in place. It is never ready, and nothing is sent to it.
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
{{ include "extproc.metadata" (list $ (printf "%s-wake-%s" (include "extproc.nameIn" (list $ $backend.namespace)) (sha256sum $pool.name | trunc 8)) $backend.namespace) }}
    {{- include "extproc.sliceLabels" $backend.name | nindent 4 }}
addressType: IPv4
ports:
  {{- range $backend.ports }}
  - {name: {{ dig "service" "portName" (printf "http-%d" (int .)) $pool | quote }}, protocol: TCP, port: 9}
  {{- end }}
endpoints:
  - addresses: [192.0.2.1]  # reserved for documentation
    conditions: {ready: false}
{{- end }}
{{- if not $pool.service }}
---
apiVersion: v1
kind: Service
{{ include "extproc.metadata" (list $ $backend.name $backend.namespace) }}
spec:
  {{- with $backend.selector }}
  selector: {{ toJson . }}
  {{- end }}
  ports:
    {{- range $backend.ports }}
    - {name: http-{{ int . }}, port: {{ int . }}}
    {{- end }}
{{- range $endpoint := $pool.endpoints | default list | uniq }}
{{- $address := regexReplaceAll "^http://|/.*$" $endpoint "" }}
{{- $host := regexReplaceAll ":[0-9]+$" $address "" | trimAll "[]" | lower }}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
{{ include "extproc.metadata" (list $ (printf "%s-%s" $backend.name (sha256sum $endpoint | trunc 8)) $backend.namespace) }}
    {{- include "extproc.sliceLabels" $backend.name | nindent 4 }}
addressType: {{ if contains ":" $host }}IPv6{{ else if regexMatch "^[0-9.]+$" $host }}IPv4{{ else }}FQDN{{ end }}
ports:
  - {name: http-80, protocol: TCP, port: {{ regexFind ":[0-9]+$" $address | trimPrefix ":" | default 80 }}}
endpoints:
  - addresses: [{{ quote $host }}]
    conditions: {ready: true}
{{- end }}
{{- end }}
{{- end }}

{{- range $namespace, $services := $granted }}
{{- range $index, $some := chunk 16 $services }}
---
apiVersion: gateway.networking.k8s.io/v1beta1
kind: ReferenceGrant
{{ include "extproc.metadata" (list $ (printf "%s-pools-%d" (include "extproc.nameIn" (list $ $namespace)) $index) $namespace) }}
spec:
  from:
    - {group: gateway.networking.k8s.io, kind: HTTPRoute, namespace: {{ quote $.Release.Namespace }}}
  to:
    {{- toYaml $some | nindent 4 }}
{{- end }}
{{- end }}
{{- end }}
