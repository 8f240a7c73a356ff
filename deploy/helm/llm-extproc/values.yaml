# `gateway.name` and one pool are all that the chart needs. docs/kubernetes.md explains the rest.

gateway:
  name: ""
  namespace: ""     # the release's, if empty
  sectionName: ""   # one listener; all of them, if empty
  hostnames: []
  inspect: true     # read the policies already there, to fit in with them; needs the right to list them
  # Where Envoy's pods run, and their labels. Only they may reach the sidecar's gRPC and API ports.
  envoyNamespace: envoy-gateway-system
  envoyPodLabels: {}  # those that Envoy Gateway gives this Gateway's pods, if empty

# shadow  Envoy sends copies and waits for nothing.
# meter   Counts exactly, but never steers or refuses.
# steer   Picks the pod, and enforces tenants and limits.
# picker  An InferencePool's endpoint picker: no routes or policies (docs/inference-pool.md).
mode: steer

# The sidecar's settings. Every key of docs/configuration.md goes here at the top level, except the
# listen addresses, `configMap` and `dataDir`. A pool takes more keys:
#   hostnames: [llama.example.com]     routes of its own, which reach it even while the sidecar is down
#   service: {name: vllm, port: 8000}  your own Service over its pods, in place of the chart's
#   apiKey: KEY                        its pods' key, as the secrets below
#   keda: {deployment: vllm, maxReplicas: 8, requestsPerPod: 32}   a ScaledObject for its Deployment
pools: []
#  - {name: llama, selector: app=vllm-llama, ports: [8000]}
# A provider takes `apiKey` too, and in place of `caFile`, `caConfigMap`: a ConfigMap with the key ca.crt.
providers: []
#  - {name: openai, url: "https://api.openai.com/v1", apis: [chat], apiKey: {secretName: openai, key: key}}
models: []
# pathPrefix: /llm  serves the API at /llm/v1, and leaves the Gateway's other paths alone
# `auth: keys` keeps the gateway closed even with no tenant here, for keys that the admin API makes.
tenants: []
requests:
  maxBodyBytes: 33554432  # also Envoy's request buffer
  # allowEngineFields: [lora_path]  # engine controls that tenants may send; see docs/engine-controls.md
admission:
  maxWaitSeconds: 30      # Envoy's message timeout is 10 s longer than the longest wait, a pool's wake included
  # protectCache: true    # cold conversations wait for room in a cache; see docs/agents.md
grpc:
  transport: grpcio       # nghttp2 takes less CPU; see docs/performance.md
drain:
  delaySeconds: 10        # for Envoy to learn that a pod is leaving
  timeoutSeconds: 900     # the pod's grace period is 30 s longer

# Each of these is a string, which the chart keeps in a Secret, or {secretName: NAME, key: KEY}.
# adminToken:      generated once, if unset
# upstreamApiKey:
# database:        a PostgreSQL URL
# valkey:          a Valkey or Redis URL, in place of the bundled one

# A volume for the ledger and batches, in SQLite. For one replica; several need `database`.
persistence:
  enabled: false
  size: 20Gi
  storageClass: ""
  existingClaim: ""

replicas: 1
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  targetCPUUtilization: 120  # percent of the request; a replica can use one core
  metrics: []                # more entries for the HorizontalPodAutoscaler

# For the pools that have `keda`.
keda:
  prometheusUrl: ""      # the Prometheus that scrapes the sidecar
  matchers: ""           # what picks this release's series there; namespace="NAMESPACE", if empty
  authenticationRef: {}  # {name, kind} of a TriggerAuthentication, if Prometheus needs one
  authModes: bearer      # with that

# Runs when there are several replicas and `valkey` is unset.
bundledValkey:
  image: docker.io/valkey/valkey:8.1-alpine
  # password: as the secrets above, of letters and digits; generated once, if unset
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 512Mi}
  # nodeSelector, tolerations, priorityClassName: the sidecar's, if unset
  # affinity, podLabels, podAnnotations: none, if unset

httpRoute:
  enabled: true
  annotations: {}  # for all of the chart's routes
# HTTPRoutes of your own that get the policies too: {name, namespace, sectionName}.
existingRoutes: []
# The route to the Files and Batch API, /v1/me and the 426 for WebSockets. `enabled` follows httpRoute.enabled unless set.
batchRoute: {}

envoyExtensionPolicy:
  enabled: true
  mergeType: StrategicMerge  # "" replaces the Gateway's policy on our routes
  # failOpen: if unset, true until there are keys, a tenantHeader, limits or prices
  # extProcBefore: extProc entries to run before ours; a copy of the Gateway's, if unset
backendTrafficPolicy:
  enabled: true
  mergeType: StrategicMerge
  # streamIdleTimeout: if unset, 15m, or more where a wait, a deadline or firstTokenSeconds needs it
  # requestBufferMode: LimitOnly, on Envoy Gateway 1.10, lets the sidecar refuse a request before its upload
clientTrafficPolicy:
  enabled: true  # it stays out by itself where Helm can see that the Gateway has one
  # requestReceivedTimeout: the longest upload, on every route of the listener; none, if unset
# The body of a SecurityPolicy, which the chart attaches to every route.
securityPolicy: {}
# Envoy's own limit on each tenant's tokens. It needs Envoy Gateway's rate-limit service.
tokenRateLimit:
  enabled: false
  tokens: 1000000
  unit: Hour

service:
  annotations: {}
networkPolicy:
  enabled: true
  adminFrom: []  # who may reach the admin port, as NetworkPolicy peers; anyone in the cluster, if empty
podDisruptionBudget:
  enabled: true
rbac:
  create: true
serviceAccount:
  create: true
  name: ""
  annotations: {}

monitoring:
  scrapeAnnotations: true  # prometheus.io/*, unless there is a ServiceMonitor
  serviceMonitor: false
  envoyPodMonitor: false   # Envoy's ext_proc statistics, which show requests that bypass the sidecar
  prometheusRule: false
  runbookUrl: docs/runbook.md  # where the alerts link to: your copy of that page
  dashboard: false         # a ConfigMap for Grafana's dashboard loader
  interval: 15s
  labels: {}               # for the Prometheus Operator's objects, such as `release: prometheus`

image:
  repository: llm-extproc  # none is published: build and push your own
  tag: ""                  # the chart's appVersion, if empty
  digest: ""               # sha256:HEX, which then decides
  pullPolicy: IfNotPresent
imagePullSecrets: []
resources:
  requests: {cpu: 500m, memory: 512Mi}
  limits: {memory: 1Gi}
podSecurityContext:  # on OpenShift, set the three ids to null
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
commonLabels: {}       # on every object and pod
commonAnnotations: {}
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
priorityClassName: ""
initContainers: []
extraContainers: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
fullnameOverride: ""
