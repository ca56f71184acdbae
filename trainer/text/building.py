"""From files to a learner, the same way on every rank."""

from pathlib import Path

import torch
from pydantic import BaseModel

from russet.errors import UserError
from russet.files.atomic import atomic_write
from russet.models.devices import compute_dtype, out_of_memory
from russet.models.network import Network
from russet.trainer.checkpoints import Checkpoint
from russet.trainer.config import TrainSection
from russet.trainer.ranks import Ranks
from russet.trainer.text.policy import Policy
from russet.weights.anchors import open_anchor, write_source
from russet.weights.planes import WeightFormat

CPU = torch.device("cpu")


class Setup(BaseModel):
    description: Path
    model: Path | None
    """The starting model's folder, unless a checkpoint or the base has all of its weights."""
    base: Path | None
    """The starting model as an anchor, if adapters or a KL penalty need it."""
    checkpoint: Checkpoint | None
    form: WeightFormat
    train: TrainSection
    vocabulary: int
    temperature: float
    max_new_tokens: int
    seed: int


def write_base(model: Path, form: WeightFormat, path: Path) -> str:
    """Returns its digest."""
    network = Network.pretrained(model, 0, CPU, dtype="auto")
    with atomic_write(path) as file:
        return write_source(file, lambda: network.plane(form))


def build_policy(setup: Setup, ranks: Ranks) -> Policy:
    try:
        learner = _build(setup, ranks)
    except (RuntimeError, MemoryError) as error:
        if not out_of_memory(error):
            raise
        raise UserError(
            "The model and its optimiser do not fit in the trainer's memory. Set train.lora_rank or "
            "train.offload_optimizer, or use more GPUs."
        ) from None
    if setup.checkpoint:
        for key, tensor in setup.checkpoint.tensors():
            learner.restore(key, tensor)
        learner.masters.restored()
    return learner


def _build(setup: Setup, ranks: Ranks) -> Policy:
    def empty(anchor: Path | None) -> Network:
        network = Network.empty(setup.description, setup.vocabulary, CPU, compute_dtype(ranks.device))
        if anchor:
            network.load(open_anchor(anchor))
        return network

    start, form = None, setup.form
    if form.lora_rank:
        network = empty(setup.base)
        torch.manual_seed(setup.seed)  # Each rank keeps its rows of the same random adapters.
        network.add_adapters(form)
    else:
        torch.manual_seed(setup.seed)
        network = Network.pretrained(setup.model, setup.vocabulary, CPU, "auto") if setup.model else empty(None)
        if setup.train.kl_penalty:
            (start := empty(setup.base)).place(ranks.device, ranks.size, frozen=True)
    return Policy(network, setup.train, setup.temperature, setup.max_new_tokens, form, ranks, start)


def run_follower_rank(ranks: Ranks) -> None:
    ranks.follow(lambda setup: build_policy(Setup.model_validate(setup), ranks))
