"""Engines: a model that decodes a changing batch of rows."""
