"""Questions to prompts, and results to answers. No transport and no tensors."""
