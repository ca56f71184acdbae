"""Which groups are audited, and who is quarantined for failing audits."""

import math
import random
from collections.abc import Collection, Iterable

from russet.producers.config import VerifySection
from russet.queues.keys import OPERATOR, credential_of
from russet.queues.records import Group
from russet.queues.summary import Standing

STRIKES = 3


def party_of(worker: str) -> str:
    """Return who answers for a worker's audits: its invite's name or, if it has no invite, its own id."""
    credential = credential_of(worker)
    return worker if credential == OPERATOR else credential


class Trust:
    """Keeps each party's audit record, picks the groups to audit, and decides on quarantines.

    A party is quarantined only if at least as many others are passing as are failing. When most fail, the fault is
    more likely the run's own.
    """

    def __init__(self, config: VerifySection, standings: Iterable[Standing] = ()) -> None:
        self._config = config
        self.standings = {standing.name: standing.model_copy() for standing in standings}
        self.invited: Collection[str] = ()
        self.common_failure: str | None = None
        """The last failure, while too many parties are failing for it to be any one's fault."""
        self._rng = random.SystemRandom()  # A worker must not be able to tell which group is next.
        self._lowest_reward = math.inf
        self._highest_reward = -math.inf
        self._suspects: set[str] = set()
        self._recently_passed: set[str] = set()
        """The parties that have passed an audit since the latest suspect's first failure."""

    @property
    def active(self) -> bool:
        """Whether the run audits at all. If so it audits the operator's workers too, as a control."""
        return self._config.always or bool(self.invited)

    def quarantine_reason(self, worker: str) -> str | None:
        """Return the failure for which a worker's party is quarantined, or None if it is not."""
        standing = self.standings.get(party_of(worker))
        return standing.last_failure if standing and standing.quarantined else None

    def should_audit(self, group: Group) -> bool:
        """Whether to audit a group: its party is new or in doubt, a reward is a new extreme, or it is drawn by lot."""
        if not self.active:
            return False
        standing = self._standing(group.worker)
        rewards = group.experience.rewards
        return (
            standing.streak < self._config.first
            or (bool(self._suspects) and standing.name not in self._recently_passed)
            or not self._lowest_reward <= min(rewards) <= max(rewards) <= self._highest_reward
            or self._rng.random() < self._config.share
        )

    def note_pass(self, group: Group, conclusive: bool) -> None:
        """Record a passed audit. Only a conclusive one, which could judge log-probabilities, adds to the streak."""
        standing = self._standing(group.worker)
        self._lowest_reward = min(self._lowest_reward, *group.experience.rewards)
        self._highest_reward = max(self._highest_reward, *group.experience.rewards)
        standing.verified += 1
        if not conclusive:
            return
        standing.conclusive += 1
        standing.streak += 1
        self._recently_passed.add(standing.name)
        if standing.streak >= self._config.first:
            standing.strikes = 0
            self._suspects.discard(standing.name)
            if not self._suspects:
                self.common_failure = None

    def note_unfinished(self, worker: str) -> None:
        """Record an audit that could not be finished. It is no strike, but resets the streak, so it is no way out."""
        self._standing(worker).streak = 0

    def note_failure(self, worker: str, reason: str, present: Iterable[str]) -> bool:
        """Record a failed audit, and return whether it quarantines the party. `present` is every live worker's id."""
        standing = self._standing(worker)
        standing.failed += 1
        standing.strikes += 1
        standing.streak = 0
        standing.last_failure = reason
        if standing.name not in self._suspects:
            self._suspects.add(standing.name)
            self._recently_passed = set()
        if standing.strikes < STRIKES or standing.quarantined:
            return False
        parties = {party_of(each) for each in present} | {standing.name}
        failing = parties & self._suspects
        passing = (parties & self._recently_passed) - self._suspects
        standing.quarantined = len(failing) <= len(passing)
        self.common_failure = None if standing.quarantined else reason
        if standing.quarantined:
            self._suspects.discard(standing.name)
            self._recently_passed.discard(standing.name)
        return standing.quarantined

    def forget(self, invite: str) -> None:
        """Erase the audit record of an invite that was revoked or replaced."""
        self.standings.pop(invite, None)
        self._suspects.discard(invite)
        self._recently_passed.discard(invite)

    def _standing(self, worker: str) -> Standing:
        """Return the audit record of a worker's party, starting one if there is none."""
        name = party_of(worker)
        if name not in self.standings:
            self.standings[name] = Standing(name=name)
        return self.standings[name]
