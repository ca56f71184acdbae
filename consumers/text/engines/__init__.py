"""The inference engines, for torch and MLX, which turn prompts into sampled tokens and their log-probabilities."""
