"""`russet`, with a learner that counts each prompt that it steps on.

The counts are saved and restored with the weights, so the last checkpoint's are the final model's history,
whatever the ledger believes.
"""

import torch

from russet.cli import main
from russet.trainer.text.policy import Policy

KEY = "witness/seen"
seen = torch.zeros(1 << 17, dtype=torch.int32)
batch = []
_backward = Policy.backward
_update = Policy.update
_state = Policy.state
_restore = Policy.restore


def backward(self, groups, version):
    """Remember which prompts the batch has, then compute its gradient as usual."""
    batch[:] = [group.prompt["number"] for group in groups]
    return _backward(self, groups, version)


def update(self, rate):
    """Count the last batch's prompts as trained on, then update the weights as usual."""
    for number in batch:
        seen[number] += 1
    return _update(self, rate)


if __name__ == "__main__":
    Policy.backward = backward
    Policy.update = update
    Policy.state = lambda self: _state(self) | {KEY: seen}
    Policy.restore = lambda self, key, tensor: seen.copy_(tensor) if key == KEY else _restore(self, key, tensor)
    main()
