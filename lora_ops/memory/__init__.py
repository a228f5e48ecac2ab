"""Memory arithmetic. Nothing here imports torch."""
