"""The trainer's side of the queue: reading prompts, keeping the backlog, and deciding which worker gets which."""
