"""What a run writes down as it goes: a line of metrics a step, and some of the model's answers."""

from collections.abc import Callable, Sequence
from pathlib import Path

from russet.files.journal import Journal
from russet.queues.records import Group
from russet.queues.summary import StepMetrics

HELD_OUT_SAMPLES = 5


class History:
    def __init__(self, folder: Path, decode: Callable[[Sequence[int]], str], step: int) -> None:
        """Opens the history as it stood at `step`."""
        self._metrics, self._samples = Journal(folder / "metrics.jsonl"), Journal(folder / "samples.jsonl")
        self._decode = decode
        for journal in (self._metrics, self._samples):
            journal.rewind(lambda _, row: row["step"] <= step)

    def record_step(self, metrics: StepMetrics, groups: Sequence[Group]) -> None:
        self._metrics.append(metrics.model_dump())
        self._record_group(metrics.step, groups[0], held_out=False)

    def record_evaluation(self, step: int, groups: Sequence[Group]) -> None:
        for group in groups[:HELD_OUT_SAMPLES]:
            self._record_group(step, group, held_out=True)

    def sync(self) -> None:
        self._metrics.sync()
        self._samples.sync()

    def _record_group(self, step: int, group: Group, held_out: bool) -> None:
        """Its best sample, and its worst."""
        ranked = sorted(group.experience.samples, key=lambda sample: -sample.reward)
        for sample in ranked[:1] + ranked[1:][-1:]:
            self._samples.append(
                {
                    "step": step,
                    "held_out": held_out,
                    "prompt_id": group.prompt_id,
                    "prompt": group.prompt["prompt"],
                    "answer": group.prompt.get("answer"),
                    "completion": self._decode(sample.tokens.tolist()),
                    "reward": sample.reward,
                    "outcome": sample.outcome,
                }
            )
