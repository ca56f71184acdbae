"""Running an environment in another process or behind HTTP."""
