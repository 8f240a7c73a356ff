{{- $monitoring := .Values.monitoring }}
{{- $name := include "extproc.name" . }}
{{- /* A YAML mapping takes each key once. */}}
{{- $labels := deepCopy ($monitoring.labels | default dict) }}
{{- range $key, $value := .Values.commonLabels }}{{ if eq (get $labels $key) $value }}{{ $_ := unset $labels $key }}{{ end }}{{ end }}
{{- if $monitoring.serviceMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "extproc.ownMetadata" . }}
    {{- with $labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      {{- include "extproc.labels" . | nindent 6 }}
      app.kubernetes.io/component: metrics
  endpoints:
    - port: admin
      path: /metrics
      interval: {{ $monitoring.interval }}
      relabelings:
        - {action: labeldrop, regex: endpoint}  # the Operator's own, which would displace ours
        - {action: replace, targetLabel: job, replacement: {{ quote $name }}}
        - {action: replace, targetLabel: service, replacement: {{ quote $name }}}
{{- end }}
{{- if $monitoring.envoyPodMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "extproc.metadata" (list . (printf "%s-envoy" $name) .Release.Namespace) }}
    {{- with $labels }}{{ toYaml . | nindent 4 }}{{ end }}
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
    {{- with $labels }}{{ toYaml . | nindent 4 }}{{ end }}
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
