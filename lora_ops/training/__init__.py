"""Training, evaluating and merging. Handlers check what they can before they import torch."""
