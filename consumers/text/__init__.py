"""The worker's side of the text workload: sampling episodes from a language model."""
