"""The fixture that runs a test once on each engine."""

import pytest
import torch

from russet.consumers.text.engines.choice import load_engine
from russet.models.network import Network
from russet.models.source import write_description
from russet.weights.planes import WeightFormat
from tests.support.decoding import write_weights
from tests.support.gpu import NEEDS_CUDA


@pytest.fixture(params=["torch", "mlx", pytest.param("cuda", marks=NEEDS_CUDA)])
def load(request, tmp_path_factory, monkeypatch):
    """Return a function that loads a model's folder into an engine, as a worker would, and into a network on the CPU.

    The test runs once for each engine. `cuda` is the torch engine on a GPU.
    """
    name = request.param
    if name == "cuda":
        name = "torch"
        monkeypatch.setenv("RUSSET_DEVICE", "cuda")

    def load_folder(folder, vocabulary=13, dtype="float32"):
        description = tmp_path_factory.mktemp("description")
        write_description(folder, description)
        engine = load_engine(name, description, vocabulary, WeightFormat(), dtype)
        network = Network.pretrained(folder, vocabulary, torch.device("cpu"))
        assert engine.shapes == {tensor: bits.shape for tensor, bits in network.plane()}
        write_weights(engine, network.plane())
        return engine, network

    return load_folder
