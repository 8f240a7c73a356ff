{{- range $pool := .Values.pools }}{{ with .keda }}
{{- $namespace := $pool.namespace | default $.Release.Namespace }}
{{- /* KEDA puts `keda-hpa-` before it, and needs a label of the whole. */}}
{{- $name := include "extproc.dnsLabel" (list (printf "%s-pool-%s" (include "extproc.nameIn" (list $ $namespace)) $pool.name) 54) }}
{{- $sidecars := $.Values.keda.matchers | default (printf "namespace=%q" $.Release.Namespace) }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
{{ include "extproc.metadata" (list $ $name $namespace) }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ quote .deployment }}}
  minReplicaCount: {{ include "extproc.kedaMinimum" $pool }}
  maxReplicaCount: {{ int .maxReplicas }}
  pollingInterval: 5
  cooldownPeriod: {{ int (dig "cooldownSeconds" 900 .) }}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ quote $.Values.keda.prometheusUrl }}
        query: {{ printf "sum(max_over_time(extproc_pool_demand{%s, pool=%q}[1m]))" $sidecars $pool.name | quote }}
        threshold: {{ int .requestsPerPod | quote }}
        ignoreNullValues: "false"  # a metric that has gone missing must not scale the pool down
      {{- with $.Values.keda.authenticationRef }}
        authModes: {{ quote $.Values.keda.authModes }}
      authenticationRef: {{ toJson . }}
      {{- end }}
{{- end }}{{ end }}
