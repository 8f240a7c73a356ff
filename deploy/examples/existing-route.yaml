# Puts llm-extproc on an HTTPRoute that you already have, for those who keep their policies outside the chart.
# Replace `my-route`, and apply this in its namespace. `llm-extproc` is the sidecar's Service there.
# The route's rules need `timeouts: {request: 0s}`, and the Gateway should strip our headers: see
# docs/kubernetes.md.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyExtensionPolicy
metadata:
  name: llm-extproc
spec:
  targetRefs:
    - {group: gateway.networking.k8s.io, kind: HTTPRoute, name: my-route}
  mergeType: StrategicMerge
  extProc:
    - backendRefs:
        - {name: llm-extproc, port: 9002}
      messageTimeout: 40s  # 10 s more than admission.maxWaitSeconds, and than any wait for cache or for a pool's wake
      failOpen: true       # false once there are keys, a tenantHeader, limits or prices
      processingMode:
        request: {body: Buffered}
        response: {body: Streamed, attributes: [upstream.address, upstream.request_attempt_count]}
      metadata: {writableNamespaces: [llm, envoy.lb]}
      backendSettings:
        circuitBreaker: {maxConnections: 16384, maxParallelRequests: 16384, maxPendingRequests: 16384}
        timeout: {tcp: {connectTimeout: 1s}}
        healthCheck:  # finds a dead replica long before Kubernetes does
          panicThreshold: 1
          active:
            type: GRPC
            grpc: {service: readiness}
            interval: 500ms
            timeout: 2s
            unhealthyThreshold: 1
            healthyThreshold: 1
---
# Without this, Envoy ignores the sidecar's pick and refuses requests over 32 KiB.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: BackendTrafficPolicy
metadata:
  name: llm-extproc
spec:
  targetRefs:
    - {group: gateway.networking.k8s.io, kind: HTTPRoute, name: my-route}
  mergeType: StrategicMerge
  requestBuffer: {limit: "33554432"}  # requests.maxBodyBytes
  routingType: Endpoint
  loadBalancer:
    type: LeastRequest
    endpointOverride:
      extractFrom: [{header: x-gateway-destination-endpoint}]
  retry:
    numRetries: 2
    retryOn:
      triggers: [connect-failure, reset-before-request, retriable-status-codes]
      httpStatusCodes: [429, 503]  # routing.retryOn
  timeout:
    tcp: {connectTimeout: 1s}
    http: {streamIdleTimeout: 15m0s, connectionIdleTimeout: 4s}
  circuitBreaker:
    {maxConnections: 16384, maxParallelRequests: 16384, maxPendingRequests: 16384, maxParallelRetries: 16384}
