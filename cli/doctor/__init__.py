"""`mlkit doctor`."""
