# With config-with-header.yaml, every key of release 1's config file.
pools:
  - {name: selected, selector: app=vllm, namespace: models, ports: [8000], models: [llama]}
  - {name: referred, inferencePool: vllm}
  - {name: listed, endpoints: ["127.0.0.1:8000"]}
models:
  - {name: chat, targets: [{model: llama, weight: 2}]}
tenants:
  - name: acme
    priority: 1
    models: [chat]
    suspended: false
    keys:
      - sha256:0000000000000000000000000000000000000000000000000000000000000001
      - {hash: "sha256:0000000000000000000000000000000000000000000000000000000000000002", name: ci}
    limits: &limits
      - {requests: 1, per: minute, reportOnly: true}
      - {tokens: 1, per: hour}
      - {spend: 1.5, per: day}
      - {spend: 9, per: month}
      - {concurrent: 1}
tenantDefaults: {priority: -1, models: [chat], suspended: false, limits: *limits}
prices: [{model: llama, input: 1, output: 2, cachedInput: 0.5}]
currency: eur
passthroughPaths: [/tokenize]
meterOnly: false
debugHeaders: true
recordBodies: true
upstreamApiKey: secret
requests:
  maxBodyBytes: 1048576
  maxBufferedBytes: 8388608
  deadlineSeconds: 600
  continuousUsage: true
  defaultMaxTokens: 512
routing: {policy: least-requests, fallbacks: 1}
admission: {maxRequestsPerEndpoint: 8, maxQueued: 10, maxQueuedBytes: 1048576, maxWaitSeconds: 5, overflow: reject}
metrics: {maxLabelValues: 10}
log: {level: debug, requests: false, text: true}
recorder: {perModel: 5, failures: 5, maxBytes: 1048576, maxBodyBytes: 1024}
ledger: {enabled: true, retentionDays: 30}
batches: {enabled: true, quotaBytes: 1048576, maxConcurrentLines: 4, storeResponses: true}
tracing: {endpoint: "http://127.0.0.1:4318", sampleRatio: 0.5}
tls: {selfSigned: true}
kubernetes: {strictCertificates: false}
drain: {delaySeconds: 1, timeoutSeconds: 60}
listen: 127.0.0.1:8080
grpcListen: 127.0.0.1:9002
apiListen: 127.0.0.1:8081
adminListen: 127.0.0.1:9090
adminToken: secret
database: postgresql://user@127.0.0.1/extproc
valkey: valkey://127.0.0.1:6379/0
replicas: 2
