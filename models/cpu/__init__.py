"""Speed-ups that only a CPU needs. Nothing here runs on a GPU."""
