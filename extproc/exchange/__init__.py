"""One request's life: identify, resolve, admit, place, observe, settle."""
