"""A sidecar that makes a stock Envoy Gateway an LLM gateway. No Python API is public."""
