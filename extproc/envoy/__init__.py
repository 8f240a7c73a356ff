"""Envoy's ext_proc protocol: the gRPC service and the state of one stream."""
