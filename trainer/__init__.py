"""Records to weights: intake checks, packing, the loss, the step and checkpoints."""
