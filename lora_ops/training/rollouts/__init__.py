"""Batches of replies that the model has just sampled, for GRPO and distillation. Start with `source.py`."""
