"""The recipe's `[notify]` and `[log]` sections."""

from pydantic import Field

from russet.sections import Section


class NotifySection(Section):
    """Where to send word when the run ends or starves."""

    webhook: str = Field("", pattern=r"^(https?://\S+)?$")
    """An http or https URL that is sent JSON when the run ends or starves. If empty, RUSSET_WEBHOOK is used."""
    command: str = ""
    """A shell command to run when the run ends or starves. It gets JSON on standard input, and RUSSET_EVENT."""
    starved_after: float = Field(600.0, gt=0)
    """The run counts as starved once the trainer has waited this many seconds with no usable group."""


class LogSection(Section):
    """Which experiment trackers get the run's metrics."""

    tensorboard: bool = False
    """Whether to log to the folder `tensorboard` inside the run's folder. This needs the `tensorboard` extra."""
    wandb: str = ""
    """The Weights & Biases project to log to. This needs the `wandb` extra."""
