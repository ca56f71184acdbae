"""What dispatch asks of a workload, and the checks that every workload's records go through."""

from typing import Any, Protocol

from russet.queues.messages import Payload, Spec, Task
from russet.queues.records import Experience, Record
from russet.queues.verdicts import Rejected, Verdict


class Intake(Protocol):
    """The part of a `Workload` that faces the queue: it turns rows into payloads, and records into experience."""

    @property
    def spec(self) -> Spec:
        """What workers are told to follow."""

    @property
    def group_size(self) -> int:
        """The number of samples in a training task."""

    @property
    def record_type(self) -> type[Record]:
        """The class that a record's header is parsed as."""

    def prepare(self, row: dict[str, Any]) -> Payload:
        """Return the fields that a task for this row carries.

        Raises BadPrompt to set the row aside, or Unavailable to have it tried again later.
        """

    def check(self, record: Any, arrays: bytes, task: Task) -> Experience:
        """Validate a worker's answer to a task, and return its content. Raises Rejected.

        `record` is a `record_type`. This runs under the coordinator's lock, so it must be quick.
        """


def check_record(intake: Intake, spec_digest: str, record: Record, arrays: bytes, task: Task) -> Experience:
    """Return a record's experience. Raises Rejected if it has the wrong spec, reports a failure, or is invalid."""
    if record.spec != spec_digest:
        raise Rejected(Verdict.WRONG_SPEC, f"it was made under spec {record.spec[:40]}, and the run's is {spec_digest}")
    if record.failure:
        raise Rejected(record.failure, record.detail)
    return intake.check(record, arrays, task)
