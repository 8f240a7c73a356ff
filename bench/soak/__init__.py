"""Proof that the sidecar holds under faults, abuse and ten times the usual sizes."""
