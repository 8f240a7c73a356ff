apiVersion: v2
name: llm-extproc
description: A sidecar that makes a stock Envoy Gateway an LLM gateway
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
