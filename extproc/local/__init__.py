"""`up` and `demo`: a real Envoy beside the sidecar, and simulated model servers."""
