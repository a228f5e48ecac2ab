"""Memory estimates, and the choice of a checkpointing policy and a micro-batch size. No torch."""
