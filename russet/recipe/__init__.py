"""Recipes: their schema, the bundled ones, and TRL's YAML."""
