"""Keeps the routing state of all replicas alike. There is no I/O here: messages come and go as bytes."""
