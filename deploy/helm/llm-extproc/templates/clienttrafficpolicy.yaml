{{- /* These do not merge: beside another, one of the two would be ignored. */}}
{{- if and .Values.clientTrafficPolicy.enabled (ne .Values.mode "picker") }}
{{- if not (include "extproc.gatewayPolicies" (list . "ClientTrafficPolicy") | fromJsonArray) }}
{{- $namespace := include "extproc.gatewayNamespace" . }}
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: ClientTrafficPolicy
{{ include "extproc.metadata" (list . (include "extproc.nameIn" (list . $namespace)) $namespace) }}
spec:
  targetRefs: [{{ include "extproc.gatewayTarget" . }}]
  http1: {http10: {}}  # which nginx sends, unless told otherwise
  {{- with .Values.clientTrafficPolicy.requestReceivedTimeout }}
  timeout: {http: {requestReceivedTimeout: {{ . }}}}
  {{- end }}
  headers:
    withUnderscoresAction: DropHeader  # the default refuses the whole request
    earlyRequestHeaders:
      remove: {{ include "extproc.strippedHeaders" . }}
      {{- if and .Values.providers (eq .Values.mode "steer") (not .Values.meterOnly) }}
      removeOnMatch: [{type: Prefix, value: x-envoy-}]  # or one that a client makes up would reach a provider
      {{- end }}
      addIfAbsent: [{name: x-client-request-id, value: "%REQ(x-request-id)%"}]  # before Envoy replaces it
{{- end }}
{{- end }}
