{{/* What the Gateway's owner must do by hand. */}}
{{- define "extproc.gatewayNotes" -}}
{{- $gatewayNamespace := include "extproc.gatewayNamespace" . -}}
{{- $stripped := include "extproc.strippedHeaders" . | fromJsonArray -}}

{{- $lacking := list -}}
{{- $theirs := include "extproc.gatewayPolicies" (list . "ClientTrafficPolicy") | fromJsonArray -}}
{{- range $policy := $theirs -}}
  {{- $removed := dig "headers" "earlyRequestHeaders" "remove" list $policy.spec | toJson | lower | fromJsonArray -}}
  {{- range $stripped }}{{ if not (has . $removed) }}{{ $lacking = append $lacking $policy.name | uniq }}{{ end }}{{ end -}}
{{- end -}}
{{- if or $lacking (and (not $theirs) (not .Values.clientTrafficPolicy.enabled)) }}

WARNING: The chart made no ClientTrafficPolicy. Until you add these lines to the Gateway's own
{{- with $lacking }} ({{ $gatewayNamespace }}/{{ join ", " . }}){{ end }},
a client can choose its pod while the sidecar is down{{ if .Values.tenantHeader }}, and may be able to name its own tenant{{ end }}:

     spec:
       headers:
         earlyRequestHeaders:
           remove:
             {{- toYaml $stripped | nindent 13 }}
{{- end -}}

{{- if and .Values.envoyExtensionPolicy.enabled (include "extproc.processorsBefore" . | fromJsonArray) }}

Envoy Gateway does not merge lists of external processors, so our EnvoyExtensionPolicy holds a copy of the
Gateway's. Upgrade this release whenever those change.
{{- end -}}

{{- $kinds := dict "EnvoyExtensionPolicy" .Values.envoyExtensionPolicy.enabled "SecurityPolicy" .Values.securityPolicy
      "BackendTrafficPolicy" (and .Values.backendTrafficPolicy.enabled (ne .Values.mode "shadow")) -}}
{{- range $route := .Values.existingRoutes -}}
{{- $namespace := $route.namespace | default $.Release.Namespace -}}
{{- range $kind, $made := $kinds }}{{ if $made -}}
{{- range include "extproc.otherPolicies" (list $ $kind $namespace (merge (dict "kind" "HTTPRoute") $route)) | fromJsonArray }}

WARNING: The route {{ $namespace }}/{{ $route.name }} already has the {{ $kind }} {{ .name }}, and only one applies.
Copy the chart's settings into yours (helm -n {{ $.Release.Namespace }} get manifest {{ $.Release.Name }}), and switch the chart's off.
{{- end -}}
{{- end }}{{ end -}}
{{- end -}}

{{- if and .Values.tenantHeader (not .Values.securityPolicy) (not (include "extproc.gatewayPolicies" (list . "SecurityPolicy") | fromJsonArray)) }}

WARNING: Helm sees no SecurityPolicy on the Gateway. On a route where none sets {{ .Values.tenantHeader }},
requests have no tenant. Set securityPolicy to cover every route (docs/kubernetes.md).
{{- end -}}

{{- if and (ne $gatewayNamespace .Release.Namespace) .Values.httpRoute.enabled }}

The Gateway's listener must admit routes from the namespace {{ .Release.Namespace }} (allowedRoutes.namespaces).
{{- end -}}
{{- end -}}
