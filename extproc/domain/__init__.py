"""The values that all layers share, and the interfaces of the store and the cluster."""
