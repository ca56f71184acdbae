"""Building a `Policy` from a model's files or a checkpoint, in the same way on every rank."""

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


class PolicySetup(BaseModel):
    """All that `build_policy` needs. Rank 0 broadcasts it to the other ranks."""

    description: Path
    """The folder with the model's config and tokenizer."""
    model: Path | None
    """The starting model's folder, or None if the checkpoint or the base has all of its weights."""
    base: Path | None
    """The file that `write_base` wrote, if LoRA or a KL penalty needs the starting model."""
    checkpoint: Checkpoint | None
    weight_format: WeightFormat
    train: TrainSection
    vocabulary: int
    temperature: float
    max_new_tokens: int
    seed: int


def write_base(model: Path, weight_format: WeightFormat, path: Path) -> str:
    """Write the starting model to `path` as an anchor in the run's weight format, and return its digest."""
    network = Network.pretrained(model, 0, CPU, dtype="auto")
    with atomic_write(path) as file:
        return write_source(file, lambda: network.plane(weight_format))


def build_policy(setup: PolicySetup, ranks: Ranks) -> Policy:
    """Load the model onto this rank's device, and restore the checkpoint if there is one."""
    try:
        policy = _load_policy(setup, ranks)
    except (RuntimeError, MemoryError) as error:
        if not out_of_memory(error):
            raise
        raise UserError(
            "The model and its optimiser do not fit in the trainer's memory. Set train.lora_rank or "
            "train.offload_optimizer, or use more GPUs."
        ) from None
    if setup.checkpoint:
        for key, tensor in setup.checkpoint.tensors():
            policy.restore(key, tensor)
        policy.masters.update_network()
    return policy


def _load_policy(setup: PolicySetup, ranks: Ranks) -> Policy:
    """Build the policy as it is before the first step, with a reference model if a KL penalty needs one."""

    def network_from(anchor: Path | None) -> Network:
        network = Network.uninitialised(setup.description, setup.vocabulary, CPU, compute_dtype(ranks.device))
        if anchor:
            network.load_plane(open_anchor(anchor))
        return network

    reference = None
    if setup.weight_format.lora_rank:
        network = network_from(setup.base)
        torch.manual_seed(setup.seed)  # Each rank keeps its rows of the same random adapters.
        network.add_adapters(setup.weight_format)
    else:
        torch.manual_seed(setup.seed)
        network = Network.pretrained(setup.model, setup.vocabulary, CPU, "auto") if setup.model else network_from(None)
        if setup.train.kl_penalty:
            reference = network_from(setup.base)
            reference.prepare_for_training(ranks.device, ranks.size, frozen=True)
    return Policy(network, setup.train, setup.temperature, setup.max_new_tokens, setup.weight_format, ranks, reference)


def run_follower_rank(ranks: Ranks) -> None:
    """Run a rank other than 0: build the policy that rank 0 describes, and compute with it until rank 0 ends."""
    ranks.follow(lambda setup: build_policy(PolicySetup.model_validate(setup), ranks))
