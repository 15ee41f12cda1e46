"""Row influence and bootstrap validation, which do not use a `Summary`."""
