"""Fuzzing of every parser that we wrote."""
