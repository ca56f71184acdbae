"""Tasks: how a prompt is put to the model, and how a completion is graded."""
