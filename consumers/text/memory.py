"""How many groups a machine decodes at once, from its memory and the model's real sizes."""

from dataclasses import dataclass
from typing import Any

from russet.errors import UserError
from russet.weights.planes import GROUP, INT8

GB = 1 << 30
KNEE = 24 * GB
SHARES = (0.7, 0.42)
"""What a worker may take of a machine's memory up to the knee, and of the rest. The remainder is its owner's."""
CARD_SHARE = 0.9
CACHE_COPIES = 2
"""A cache is copied whole as it grows and as rows leave it."""
PROMPT_TOKENS = 1024
"""Allowed for in each sample. With longer prompts, a failed allocation shrinks the batch."""


@dataclass(frozen=True)
class Machine:
    memory: int
    value_bytes: int
    """Of a weight or a cached value, as the engine computes."""
    most_groups: int
    """Beyond which this device gains no speed."""
    card: bool = False
    """Its memory is a GPU's own, and not shared with the owner's programs."""
    keeps_codes: bool = False
    """Its engine computes with int8 weights as they are."""


def usable(memory: int, card: bool = False) -> float:
    return CARD_SHARE * memory if card else SHARES[0] * min(memory, KNEE) + SHARES[1] * max(0, memory - KNEE)


def cache_bytes(config: dict[str, Any], value_bytes: int) -> int:
    """Keys and values for one token. A convolution's state does not grow with the sample."""
    layers = sum(kind != "conv" for kind in config.get("layer_types") or ()) or config["num_hidden_layers"]
    width = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return int(2 * layers * config["num_key_value_heads"] * width * value_bytes)


def weight_bytes(machine: Machine, anchor: int, plane: str) -> int:
    """What an engine holds for an anchor of this size."""
    if plane != INT8:
        return anchor * machine.value_bytes // 2
    count = anchor * GROUP // (GROUP + 4)
    if machine.keeps_codes:
        return count + 2 * machine.value_bytes * count // GROUP
    return count * machine.value_bytes + (0 if machine.card else anchor)


def groups_that_fit(machine: Machine, weights: int, config: dict[str, Any], samples: int, new_tokens: int) -> int:
    """A power of two. The group size is the run's, so a machine that cannot hold one group is refused."""
    tokens = min(PROMPT_TOKENS + new_tokens, config["max_position_embeddings"])
    group = CACHE_COPIES * samples * tokens * cache_bytes(config, machine.value_bytes)
    room = usable(machine.memory, machine.card)
    if (count := int((room - weights) // group)) < 1:
        raise UserError(
            f"This run needs {(weights + group) / GB:.1f} GB for its weights and one group, and a machine with "
            f"{machine.memory / GB:.3g} GB can spare {room / GB:.1f}. Use a larger one, or raise --memory."
        )
    return min(machine.most_groups, 1 << (count.bit_length() - 1))
