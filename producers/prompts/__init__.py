"""Where prompts come from: file readers, enqueueing, and the backlog in the store."""
