"""The fixture that runs a test once on each engine."""

import pytest
import torch

from russet.consumers.text.engines.choice import load_engine
from russet.models.network import Network
from russet.models.source import write_description
from russet.weights.planes import WeightFormat
from russet.weights.updates import Patch


@pytest.fixture(params=["torch", "mlx"])
def load(request, tmp_path_factory):
    """Return a function that loads a model's folder into an engine and the trainer's network, and returns both.

    A test that uses it runs twice: on the torch engine and on the MLX one.
    """

    def loaded(folder, vocabulary=13, dtype="float32"):
        described = tmp_path_factory.mktemp("described")
        write_description(folder, described)
        engine = load_engine(request.param, described, vocabulary, WeightFormat(), dtype)
        network = Network.pretrained(folder, vocabulary, torch.device("cpu"))
        assert engine.shapes == {name: bits.shape for name, bits in network.plane()}
        for name, bits in network.plane():
            engine.write(Patch(name, None, bits.reshape(-1)))
        return engine, network

    return loaded
