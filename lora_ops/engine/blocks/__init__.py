"""What a decoder layer is made of. Each block has its own forward and backward pass."""
