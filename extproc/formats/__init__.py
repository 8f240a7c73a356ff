"""Reading and editing the bytes of each API, with no I/O."""
