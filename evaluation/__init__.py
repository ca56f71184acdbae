"""Scoring outside a run: local models and endpoints for `russet eval`, and ready completions for `russet grade`."""
