"""Prompts in: readers, the backlog, and the dispatcher with its ledger."""
