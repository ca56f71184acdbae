"""One training run: checking it, starting and ending its parts, its folder, and reaching it from another process."""
