"""The trainer's side of the text workload: intake, verification, packing, losses and the optimiser step."""
