"""The reference kernels, in plain PyTorch. They run on any device, and document each kernel's contract."""
