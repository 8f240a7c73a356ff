{{- if include "extproc.bundlesValkey" . }}
{{- $valkey := .Values.bundledValkey }}
{{- $metadata := include "extproc.metadata" (list . (printf "%s-valkey" (include "extproc.name" .)) .Release.Namespace) }}
apiVersion: apps/v1
kind: Deployment
{{ $metadata }}
spec:
  replicas: 1
  strategy: {type: Recreate}  # two at once would split the replicas between them
  selector:
    matchLabels:
      {{- include "extproc.valkeyLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "extproc.valkeyLabels" . | fromYaml) ($valkey.podLabels | default dict) (.Values.commonLabels | default dict) | toYaml | nindent 8 }}
      annotations:
        {{- /* Applying a render that leaves the password to the pod deletes one that an earlier render held. */}}
        checksum/password: {{ $valkey.password | default (include "extproc.podGeneratesSecrets" . | default nil) | toJson | sha256sum | quote }}
        {{- with merge dict ($valkey.podAnnotations | default dict) (.Values.commonAnnotations | default dict) }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      automountServiceAccountToken: false
      {{- include "extproc.podSettings" (list . $valkey) | nindent 6 }}
      {{- with $valkey.affinity }}
      affinity: {{ toJson . }}
      {{- end }}
      containers:
        - name: valkey
          image: {{ regexReplaceAll "^valkey/" $valkey.image "docker.io/valkey/" | quote }}  # CRI-O refuses a short name
          command: [valkey-server]
          # It holds only live state, which the replicas publish again.
          args: [--port, "6379", --save, "", --appendonly, "no", --requirepass, $(VALKEY_PASSWORD)]
          env:
            - name: VALKEY_PASSWORD
              valueFrom: {secretKeyRef: {{ include "extproc.secretKeyRef" (list . "valkeyPassword") }}}
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
          resources: {{ toJson $valkey.resources }}
          {{- include "extproc.containerSecurity" . | nindent 10 }}
---
apiVersion: v1
kind: Service
{{ $metadata }}
spec:
  selector:
    {{- include "extproc.valkeyLabels" . | nindent 4 }}
  ports:
    - {name: valkey, port: 6379}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ $metadata }}
spec:
  podSelector:
    matchLabels:
      {{- include "extproc.valkeyLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 6379}]
      from:
        - podSelector:
            matchLabels:
              {{- include "extproc.sidecarLabels" . | nindent 14 }}
{{- end }}
{{- end }}
