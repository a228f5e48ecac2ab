"""The arithmetic of a decoder layer. `triton/` mirrors `reference/`, and `interface.py` joins them."""
