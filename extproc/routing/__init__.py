"""Which endpoint gets a request, and when."""
