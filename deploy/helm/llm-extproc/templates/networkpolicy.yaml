{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "extproc.ownMetadata" . }}
spec:
  podSelector:
    matchLabels:
      {{- include "extproc.sidecarLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # Whoever reaches these ports is believed about who the tenant is.
    - ports: [{port: 9002}, {port: 8081}]
      from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ quote .Values.gateway.envoyNamespace }}
          podSelector:
            matchLabels:
              {{- include "extproc.envoyPodLabels" . | nindent 14 }}
    - ports: [{port: 9090}]
      {{- with .Values.networkPolicy.adminFrom }}
      from:
        - podSelector:
            matchLabels:
              {{- include "extproc.sidecarLabels" $ | nindent 14 }}
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
