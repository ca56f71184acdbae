"""Working out how many groups a machine can decode at once, from its memory and the model's sizes."""

from dataclasses import dataclass
from typing import Any

from russet.errors import UserError
from russet.weights.planes import GROUP, INT8

GB = 1 << 30
FIRST_TIER = 24 * GB
FIRST_TIER_SHARE = 0.7
"""The share of a machine's first 24 GB that a worker may take. The remainder is left for its owner."""
UPPER_TIER_SHARE = 0.42
"""The share that a worker may take of the memory beyond that."""
CARD_SHARE = 0.9
"""The share that a worker may take of a GPU's own free memory."""
CACHE_COPIES = 2
"""While a KV cache grows, the old one and the new one are both in memory."""
PROMPT_TOKENS = 1024
"""The prompt length that the estimate assumes. With longer prompts, a failed allocation shrinks the batch."""


@dataclass(frozen=True)
class Machine:
    """What a machine offers an engine."""

    memory: int
    """In bytes."""
    value_bytes: int
    """The size of one weight or cached value, in the precision that the engine computes in."""
    most_groups: int
    """The number of groups beyond which a larger batch is no faster on this device."""
    card: bool = False
    """Whether `memory` is a GPU's own, and so not shared with the owner's programs."""
    keeps_codes: bool = False
    """Whether the engine computes with int8 weights as they are, without dequantising them first."""


def usable(memory: int, card: bool = False) -> float:
    """Return how many bytes a worker may take of a machine's memory, or of a GPU's own if `card` is set."""
    if card:
        return CARD_SHARE * memory
    return FIRST_TIER_SHARE * min(memory, FIRST_TIER) + UPPER_TIER_SHARE * max(0, memory - FIRST_TIER)


def kv_bytes_per_token(config: dict[str, Any], value_bytes: int) -> int:
    """Return the size of one token's keys and values over all layers. Convolution layers cache nothing per token."""
    layers = sum(kind != "conv" for kind in config.get("layer_types") or ()) or config["num_hidden_layers"]
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return int(2 * layers * config["num_key_value_heads"] * head_dim * value_bytes)


def weight_bytes(machine: Machine, anchor: int, plane: str) -> int:
    """Return the memory that an engine needs for the weights, given the size of their anchor in bytes."""
    if plane != INT8:
        return anchor * machine.value_bytes // 2
    count = anchor * GROUP // (GROUP + 4)  # Each group of codes comes with a 2-byte scale and a 2-byte bias.
    if machine.keeps_codes:
        return count + 2 * machine.value_bytes * count // GROUP
    # The torch engine keeps the codes too, on the host.
    return count * machine.value_bytes + (0 if machine.card else anchor)


def groups_that_fit(machine: Machine, weights: int, config: dict[str, Any], samples: int, new_tokens: int) -> int:
    """Return how many groups' KV caches fit beside the weights, rounded down to a power of two.

    Raises UserError if not even one does, since a worker cannot change the run's group size.
    """
    tokens = min(PROMPT_TOKENS + new_tokens, config["max_position_embeddings"])
    group = CACHE_COPIES * samples * tokens * kv_bytes_per_token(config, machine.value_bytes)
    room = usable(machine.memory, machine.card)
    count = int((room - weights) // group)
    if count < 1:
        raise UserError(
            f"This run needs {(weights + group) / GB:.1f} GB for its weights and one group, and a machine with "
            f"{machine.memory / GB:.3g} GB can spare {room / GB:.1f}. Use a larger one, or raise --memory."
        )
    return min(machine.most_groups, 1 << (count.bit_length() - 1))
