"""State that replicas share through Valkey."""
