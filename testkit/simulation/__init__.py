"""Modelled pods, the workloads played against them, and the routing policies compared on them."""
