"""Multi-GPU training. Rank 0 runs the loop and the optimizer, and tells the other ranks what to compute."""
