"""Wiring, start-up and drain."""
