"""What training minimizes, as a function of the sequences' log-probabilities."""
