"""Token ids in; log-probabilities and pooled hidden states out. It knows no questions."""
