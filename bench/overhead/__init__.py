"""What the sidecar costs in CPU, latency and memory, beside the least that any grpcio processor could."""
