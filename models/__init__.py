"""What the torch engine and the trainer share: finding a model, loading it, and its forward pass."""
