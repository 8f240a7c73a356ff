{{- $monitoring := .Values.monitoring }}
{{- $name := include "extproc.name" . }}
{{- if $monitoring.serviceMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "extproc.ownMetadata" . }}
    {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      {{- include "extproc.sidecarLabels" . | nindent 6 }}
  endpoints:
    - {port: admin, path: /metrics, interval: {{ $monitoring.interval }}}
{{- end }}
{{- if $monitoring.envoyPodMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "extproc.metadata" (list . (printf "%s-envoy" $name) .Release.Namespace) }}
    {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  namespaceSelector:
    matchNames: [{{ quote .Values.gateway.envoyNamespace }}]
  selector:
    matchLabels:
      {{- include "extproc.envoyPodLabels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      path: /stats/prometheus
      interval: {{ $monitoring.interval }}
      metricRelabelings:
        - {action: keep, sourceLabels: [__name__], regex: envoy_http_ext_proc_.*}
{{- end }}
{{- if $monitoring.prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "extproc.ownMetadata" . }}
    {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace "docs/runbook.md#" (print $monitoring.runbookUrl "#") | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
{{ include "extproc.metadata" (list . (printf "%s-dashboard" $name) .Release.Namespace) }}
    grafana_dashboard: "1"
data:
  llm-extproc.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
