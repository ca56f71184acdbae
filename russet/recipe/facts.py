"""What a run's summary says of its recipe."""

from collections.abc import Iterable

from russet.queues.summary import RecipeFacts
from russet.queues.tasks import ONLY_TASK
from russet.recipe.schema import Recipe
from russet.recipe.tasks import task_key
from russet.trainer.config import CEILINGS

SHAPED_ENVIRONMENTS = ("gsm8k", "search")
EPOCHS = "data.epochs"


def recipe_facts(recipe: Recipe, with_prompts: Iterable[str]) -> RecipeFacts:
    """Return the facts by which the diagnosis leaves out advice that this recipe cannot take.

    `with_prompts` names the tasks that are trained on prompts of their own.
    """
    train = recipe.train
    owners = (name if EPOCHS in recipe.all_tasks[name].own_keys else ONLY_TASK for name in with_prompts)
    return RecipeFacts(
        has_target_reward=train.target_reward is not None,
        can_add_shaping=recipe.env.name in SHAPED_ENVIRONMENTS and not recipe.env.shaping,
        max_learning_rate=train.max_learning_rate or CEILINGS["LoRA" if train.lora_rank else "full"],
        epochs_keys=[task_key(name, EPOCHS) for name in dict.fromkeys(owners)],
    )
