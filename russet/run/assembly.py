"""The parts of a term that need torch: its learner, and the model that it leaves behind."""

import logging
import shutil
from contextlib import suppress
from pathlib import Path

from russet.errors import UserError
from russet.files.atomic import atomic_folder
from russet.models.devices import best_device
from russet.run.folder import RunFolder
from russet.run.preflight import Plan
from russet.trainer.checkpoints import Checkpoint
from russet.trainer.ranks import Ranks
from russet.trainer.text.building import Setup, build_policy, write_base
from russet.trainer.text.policy import Policy
from russet.weights.anchors import open_anchor
from russet.weights.chain import BASE_PREFIX, BaseWeights, base_from_listing
from russet.weights.downloads import download
from russet.weights.exports import write_adapter, write_model
from russet.weights.planes import Mismatch, digest_of

log = logging.getLogger(__name__)


def settle_base(plan: Plan, folder: RunFolder) -> BaseWeights | None:
    """Have the starting model in the folder and in the store, if adapters or a KL penalty need it."""
    if not (plan.recipe.train.lora_rank or plan.recipe.train.kl_penalty):
        return None
    if not (base := base_from_listing(plan.store.sizes(BASE_PREFIX))):
        base = BaseWeights(
            digest=write_base(plan.source.fetch(), plan.recipe.form, folder.base), bytes=folder.base.stat().st_size
        )
        with folder.base.open("rb") as file:
            plan.store.put(base.key, file)
    elif not _holds(folder.base, base):
        download(plan.store.url(base.key), folder.base)
        if not _holds(folder.base, base):
            raise UserError(f"The store's {base.key} is damaged. Delete it, and the run makes it again.")
    return base


def _holds(path: Path, base: BaseWeights) -> bool:
    with suppress(OSError, Mismatch):
        return digest_of(open_anchor(path)) == base.digest
    return False


def make_learner(
    plan: Plan, folder: RunFolder, checkpoint: Checkpoint | None, vocabulary: int, based: bool, ranks: Ranks | None
) -> Policy:
    recipe, ranks = plan.recipe, ranks or Ranks(best_device())
    setup = Setup(
        description=folder.description,
        model=None if checkpoint or recipe.train.lora_rank else plan.source.fetch(),
        base=folder.base if based else None,
        checkpoint=checkpoint,
        form=recipe.form,
        train=recipe.train,
        vocabulary=vocabulary,
        temperature=recipe.rollout.temperature,
        max_new_tokens=recipe.rollout.max_new_tokens,
        seed=recipe.seed,
    )
    log.debug("Training on %s, with %d ranks", ranks.device, ranks.size)
    ranks.broken = ranks.size > 1
    learner = build_policy(ranks.broadcast(setup), ranks)
    ranks.broken = False
    return learner


def leave_model(plan: Plan, folder: RunFolder, learner: Policy) -> None:
    """From the learner and not the store, which may be what ended the run."""
    form, tensors = plan.recipe.form, dict(learner.plane())
    if form.lora_rank:
        with atomic_folder(folder.adapter, replace=True) as fresh:
            write_adapter(fresh, tensors, form, plan.source.name, plan.source.revision)
        tensors = open_anchor(folder.base) | tensors
    with atomic_folder(folder.model, replace=True) as fresh:
        shutil.copytree(folder.description, fresh, dirs_exist_ok=True)
        write_model(fresh, tensors, form)
