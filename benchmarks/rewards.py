"""A reward function for benchmarks in which no group may be flat."""


def alternating(completions, **_):
    """Reward the completions 0 and 1 in turn, whatever they say."""
    return [float(index % 2) for index in range(len(completions))]
