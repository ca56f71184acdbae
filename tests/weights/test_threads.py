"""Sharing items among threads."""

import itertools

import pytest

from russet.weights.threads import split_across_threads


def test_each_item_goes_to_one_thread():
    assert sorted(itertools.chain(*split_across_threads((number for number in range(5000)), list))) == list(range(5000))


def test_a_failure_stops_the_other_threads_and_is_raised():
    with pytest.raises(ZeroDivisionError):
        split_across_threads(itertools.count(), lambda numbers: [1 / (number - 100) for number in numbers])
