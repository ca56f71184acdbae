"""Why a run has had no usable group."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from russet.queues.batches import Tally
from russet.queues.summary import WorkerSummary
from russet.queues.verdicts import MEANINGS, Verdict


@dataclass
class Drought:
    """What has come in since the last usable group."""

    flat: Tally = field(default_factory=Tally)
    dropped: Counter[Verdict] = field(default_factory=Counter)

    def cause(self, workers: Sequence[WorkerSummary]) -> str:
        """The cause and its cure, without a full stop."""
        flat, present = self.flat, [worker for worker in workers if worker.present]
        troubled = [worker for worker in present or workers if worker.problem]
        if flat.groups and flat.groups >= self.dropped.total():
            mean = flat.reward / flat.samples
            seen = f"the last {flat.groups} groups were all flat, with a mean reward of {mean:.2f}"
            if mean >= 0.5:
                return f"{seen}: the task is solved. Give it harder prompts"
            if flat.truncated > flat.samples / 2:
                return f"{seen}: the task is too hard, and most samples were cut off. Raise rollout.max_new_tokens"
            return f"{seen}: the task is too hard. Give it easier prompts, a stronger model or a shaping reward"
        if self.dropped:
            ((verdict, count),) = self.dropped.most_common(1)
            return f"{count} groups were dropped as {verdict}. {MEANINGS[verdict].rstrip('.')}"
        if troubled:
            return f"worker {troubled[0].id} cannot work: {(troubled[0].problem or '').rstrip('.')}"
        if not present:
            return "there are no workers. Start `rq worker` with the variables in worker.env"
        return "the workers have finished no group. Raise train.max_idle, or lower rollout.max_new_tokens"
