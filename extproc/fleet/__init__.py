"""The model servers: discovery, probes and the model catalog."""
