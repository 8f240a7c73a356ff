"""One module for each API: how its requests, responses and errors are written."""
