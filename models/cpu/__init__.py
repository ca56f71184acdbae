"""Speed-ups that only a CPU needs. A reader who follows the GPU path can skip this package."""
