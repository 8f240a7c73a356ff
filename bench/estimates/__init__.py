"""How near the token estimates come to real tokenizers, and what they cost."""
