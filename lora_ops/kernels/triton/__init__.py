"""The Triton kernels. Each function has the signature and the meaning of its namesake in `reference/`."""
