"""Taking a trained adapter out of mlkit."""
