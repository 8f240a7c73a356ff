{{- $name := include "extproc.name" . -}}
{{- $tlsSecret := (.Values.tls | default dict).secretName -}}
{{- $podGeneratesSecrets := include "extproc.podGeneratesSecrets" . -}}
apiVersion: apps/v1
kind: Deployment
{{ include "extproc.ownMetadata" . }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- include "extproc.sidecarLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "extproc.sidecarLabels" . | fromYaml) (.Values.podLabels | default dict) (.Values.commonLabels | default dict) | toYaml | nindent 8 }}
      annotations:
        checksum/startup-settings: {{ include "extproc.startupChecksum" . | quote }}
        {{- if and .Values.monitoring.scrapeAnnotations (not .Values.monitoring.serviceMonitor) }}
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
        prometheus.io/path: /metrics
        {{- end }}
        {{- with merge dict (.Values.podAnnotations | default dict) (.Values.commonAnnotations | default dict) }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      serviceAccountName: {{ include "extproc.serviceAccount" . | quote }}
      terminationGracePeriodSeconds: {{ add (ceil .Values.drain.timeoutSeconds) 30 }}
      {{- include "extproc.podSettings" (list . dict) | nindent 6 }}
      affinity: {{ include "extproc.affinity" . }}
      {{- with .Values.topologySpreadConstraints }}
      topologySpreadConstraints: {{ toJson . }}
      {{- end }}
      {{- if or $podGeneratesSecrets .Values.initContainers }}
      initContainers:
        {{- if $podGeneratesSecrets }}
        - name: generate-secrets
          image: {{ include "extproc.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [python, -c, {{ .Files.Get "files/generate_secrets.py" | toJson }}]
          {{- $keys := include "extproc.generatedKeys" . | fromJsonArray }}
          args: {{ concat (list .Release.Namespace $name) $keys | toJson }}
          env:
            {{- range $keys }}
            - name: {{ . }}
              valueFrom: {secretKeyRef: {name: {{ quote $name }}, key: {{ . }}, optional: true}}
            {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{ toJson .Values.resources }}
          {{- include "extproc.containerSecurity" . | nindent 10 }}
        {{- end }}
        {{- with .Values.initContainers }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- end }}
      containers:
        - name: extproc
          image: {{ include "extproc.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - --config=/etc/extproc/config.yaml
            - --grpc-listen=[::]:9002
            - --api-listen=[::]:8081
            - --admin-listen=[::]:9090
            {{- if include "extproc.usesVolume" . }}
            - --data-dir=/var/lib/extproc
            {{- end }}
          env:
            - name: EXTPROC_ADMIN_TOKEN
              valueFrom: {secretKeyRef: {{ include "extproc.secretKeyRef" (list . "adminToken") }}}
            {{- if .Values.rbac.create }}
            - {name: EXTPROC_CONFIG_MAP, value: {{ quote $name }}}
            {{- end }}
            {{- range $key := list "upstreamApiKey" "database" "valkey" }}
            {{- if get $.Values $key }}
            - name: EXTPROC_{{ snakecase $key | upper }}
              valueFrom: {secretKeyRef: {{ include "extproc.secretKeyRef" (list $ $key) }}}
            {{- end }}
            {{- end }}
            {{- range $variable, $_ := include "extproc.upstreamKeys" . | fromJson }}
            - name: {{ $variable }}
              valueFrom: {secretKeyRef: {{ include "extproc.secretKeyRef" (list $ $variable) }}}
            {{- end }}
            {{- if include "extproc.bundlesValkey" . }}
            - name: VALKEY_PASSWORD
              valueFrom: {secretKeyRef: {{ include "extproc.secretKeyRef" (list . "valkeyPassword") }}}
            - name: EXTPROC_VALKEY
              value: redis://:$(VALKEY_PASSWORD)@{{ $name }}-valkey:6379/0
            {{- end }}
            {{- with .Values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: grpc, containerPort: 9002}
            - {name: api, containerPort: 8081}
            - {name: admin, containerPort: 9090}
          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson .Values.resources }}
          {{- include "extproc.containerSecurity" . | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /etc/extproc, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if include "extproc.usesVolume" . }}
            - {name: data, mountPath: /var/lib/extproc}
            {{- end }}
            {{- if $tlsSecret }}
            - {name: tls, mountPath: /etc/extproc-tls, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
        {{- with .Values.extraContainers }}{{ toYaml . | nindent 8 }}{{ end }}
      volumes:
        - name: config
          configMap: {name: {{ $name | quote }}}
        - name: tmp
          emptyDir: {}
        {{- if include "extproc.usesVolume" . }}
        - name: data
          persistentVolumeClaim: {claimName: {{ .Values.persistence.existingClaim | default $name | quote }}}
        {{- end }}
        {{- with $tlsSecret }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
