"""What the torch engine and the trainer share: finding and loading a model, and its forward pass."""
