apiVersion: v1
kind: Service
{{ include "extproc.metadata" (list . (include "extproc.name" .) .Release.Namespace (.Values.service).annotations) }}
    app.kubernetes.io/component: sidecar
spec:
  selector:
    {{- include "extproc.sidecarLabels" . | nindent 4 }}
  ports:
    - {name: grpc, port: 9002, appProtocol: {{ ternary "http2" "kubernetes.io/h2c" (eq .Values.mode "picker") }}}
    - {name: api, port: 8081}
    - {name: admin, port: 9090}
{{- if .Values.monitoring.serviceMonitor }}
---
# A draining pod is unready but still counts usage, so Prometheus needs a Service that keeps it.
apiVersion: v1
kind: Service
{{ include "extproc.metadata" (list . (printf "%s-metrics" (include "extproc.name" .)) .Release.Namespace) }}
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "extproc.sidecarLabels" . | nindent 4 }}
  ports:
    - {name: admin, port: 9090}
{{- end }}
