"""The recipe's `[notify]` and `[log]` sections."""

from pydantic import Field

from russet.sections import Section


class NotifySection(Section):
    """Where to send word when the run ends or starves."""

    webhook: str = Field("", pattern=r"^(https?://\S+)?$")
    """An http or https URL that is sent JSON when the run ends or starves. Empty: RUSSET_WEBHOOK, if that is set."""
    command: str = ""
    """A shell command for the same moments. It gets the JSON as input, and RUSSET_EVENT as a variable."""
    starved_after: float = Field(600.0, gt=0)
    """Seconds of waiting with no usable group, after which the run counts as starved."""


class LogSection(Section):
    """Which experiment trackers get the run's metrics."""

    tensorboard: bool = False
    """Write each step to the folder `tensorboard` in the run's. It needs the `tensorboard` extra."""
    wandb: str = ""
    """A Weights & Biases project to log to. It needs the `wandb` extra."""
