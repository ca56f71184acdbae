"""Planes, the delta codec, the version chain and stores. Plain numpy: no torch and no MLX."""
