"""`russet eval`: scoring local models and endpoints on the same prompts."""
