"""Whose groups are verified, and who is quarantined. An invite answers for all its workers; any other, for itself."""

import math
import random
from collections.abc import Collection, Iterable

from russet.producers.config import VerifySection
from russet.queues.keys import OPERATOR, credential_of
from russet.queues.records import Group
from russet.queues.summary import Standing

STRIKES = 3


def subject_of(worker: str) -> str:
    return worker if (credential := credential_of(worker)) == OPERATOR else credential


class Trust:
    def __init__(self, config: VerifySection, standings: Iterable[Standing] = ()) -> None:
        self._config = config
        self.standings = {standing.name: standing.model_copy() for standing in standings}
        self.invited: Collection[str] = ()
        self.blamed: str | None = None
        """The last failure, while too many are failing for it to be any one's fault."""
        self._rng = random.SystemRandom()  # A worker must not be able to tell which group is next.
        self._lowest, self._highest = math.inf, -math.inf
        self._vouched: set[str] = set()
        """Who has passed since the latest suspect's first failure."""
        self._suspects: set[str] = set()

    @property
    def active(self) -> bool:
        """The operator's own workers are verified beside invited ones, to show whether the run itself is sound."""
        return self._config.always or bool(self.invited)

    def quarantine(self, worker: str) -> str | None:
        standing = self.standings.get(subject_of(worker))
        return standing.last_failure if standing and standing.quarantined else None

    def wants(self, group: Group) -> bool:
        if not self.active:
            return False
        standing, rewards = self._standing(group.worker), [sample.reward for sample in group.experience.samples]
        return (
            standing.streak < self._config.first
            or (bool(self._suspects) and standing.name not in self._vouched)
            or not self._lowest <= min(rewards) <= max(rewards) <= self._highest
            or self._rng.random() < self._config.share
        )

    def passed(self, group: Group, conclusive: bool) -> None:
        """An audit is not conclusive when the weights have since moved too far to judge log-probabilities."""
        rewards, standing = [sample.reward for sample in group.experience.samples], self._standing(group.worker)
        self._lowest, self._highest = min(self._lowest, *rewards), max(self._highest, *rewards)
        standing.verified += 1
        if conclusive:
            standing.conclusive += 1
            standing.streak += 1
            self._vouched.add(standing.name)
            if standing.streak >= self._config.first:
                standing.strikes = 0
                self._suspects.discard(standing.name)
                self.blamed = self.blamed if self._suspects else None

    def doubted(self, worker: str) -> None:
        """An audit could not be finished. That is no strike, but it must not be a way out of being audited."""
        self._standing(worker).streak = 0

    def failed(self, worker: str, reason: str, present: Iterable[str]) -> bool:
        """Returns whether this quarantines the worker. `present` is every worker that is."""
        standing = self._standing(worker)
        standing.failed, standing.strikes, standing.streak = standing.failed + 1, standing.strikes + 1, 0
        standing.last_failure = reason
        if standing.name not in self._suspects:
            self._suspects.add(standing.name)
            self._vouched = set()
        if standing.strikes < STRIKES or standing.quarantined:
            return False
        here = {subject_of(each) for each in present} | {standing.name}
        standing.quarantined = len(here & self._suspects) <= len((here & self._vouched) - self._suspects)
        self.blamed = None if standing.quarantined else reason
        if standing.quarantined:
            self._suspects.discard(standing.name)
            self._vouched.discard(standing.name)
        return standing.quarantined

    def forget(self, credential: str) -> None:
        self.standings.pop(credential, None)
        self._suspects.discard(credential)
        self._vouched.discard(credential)

    def _standing(self, worker: str) -> Standing:
        name = subject_of(worker)
        return self.standings.get(name) or self.standings.setdefault(name, Standing(name=name))
