"""The training loop, its checkpoints and its ranks, for any workload. Losses and the optimiser step are in `text`."""
