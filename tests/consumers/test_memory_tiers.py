"""How many groups a machine of each size decodes at once."""

import pytest

from russet.consumers.text.memory import GB, Machine, groups_that_fit
from russet.errors import UserError

LFM = {
    "layer_types": ["conv"] * 18 + ["full_attention"] * 6,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128_000,
}
INT8 = int(8.47e9 * (1 + 4 / 64))
"""A byte for each parameter, and a scale and a bias for each 64."""


def tier(gigabytes, samples=8):
    return groups_that_fit(Machine(gigabytes * GB, 2, 8), INT8, LFM, samples, 10_240)


def test_the_tiers_for_an_8b_mixture_are_the_known_good_ones():
    sizes = [15, 16, 17, 18, 23, 24, 32, 36, 43, 44, 48, 192]
    assert [tier(size) for size in sizes] == [1, 1, 1, 2, 2, 4, 4, 4, 4, 8, 8, 8]
    for size, samples in ((14, 8), (8, 8), (16, 16)):
        with pytest.raises(UserError, match="can spare"):
            tier(size, samples)
