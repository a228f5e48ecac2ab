"""The arithmetic of a decoder layer. Each `x_triton.py` has its PyTorch twin in `x.py`; `interface.py` joins them."""
