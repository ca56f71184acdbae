"""How weights get from the trainer to the workers. It is plain numpy, with no torch and no MLX.

The trainer's `publisher` puts each version in a store (`stores`, `s3`), as a full copy (`anchors`) or as the change
from the version before (`deltas`, `frames`). A worker picks the objects that it needs (`chain`), fetches them
(`downloads`), and checks them before it changes its model (`updates`). `planes` defines the tensors and their digest.
"""
