apiVersion: v1
kind: Service
{{ include "extproc.ownMetadata" . }}
    app.kubernetes.io/component: sidecar
spec:
  selector:
    {{- include "extproc.sidecarLabels" . | nindent 4 }}
  ports:
    - {name: grpc, port: 9002, appProtocol: {{ ternary "http2" "kubernetes.io/h2c" (eq .Values.mode "picker") }}}
    - {name: api, port: 8081}
    - {name: admin, port: 9090}
