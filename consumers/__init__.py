"""Prompts to records: the rq worker, its rollout loop and its engines."""
