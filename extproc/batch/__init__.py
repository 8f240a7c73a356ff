"""Batches: reading their input, and running their lines on spare capacity."""
