"""How an episode asks the model for tokens."""

import asyncio
from functools import partial

from russet.consumers.text.episode_thread import EpisodeThread
from russet.consumers.text.scheduler import ScheduledGroup, Scheduler, StopRule, Turn


class Sampler:
    """Samples one episode's turns, one at a time, from the batch that all episodes share.

    It lives on the episode thread, and passes each request to the scheduler on the decoding thread. The episode is
    suspended for the whole turn, so it costs nothing per token.
    """

    def __init__(self, scheduler: Scheduler, thread: EpisodeThread, group: ScheduledGroup, episode: int) -> None:
        self._scheduler = scheduler
        self._thread = thread
        self._group = group
        self._episode = episode

    async def sample(self, tokens: list[int], stop: StopRule, limit: int, keep_cache: bool = False) -> Turn:
        """Sample what follows `tokens`, until `stop` says so or there are `limit` new tokens, and return the turn.

        `tokens` is the whole context. With `keep_cache`, a next call whose context extends this turn computes only the
        new part, and the cache takes up a row of the batch until then or until `close`.
        """
        ended = asyncio.Event()
        on_end = partial(self._thread.to_episodes, ended.set)
        turn = Turn(self._group, self._episode, tokens, stop, limit, keep_cache, on_end)
        self._thread.to_decoder(partial(self._scheduler.submit, turn))
        await ended.wait()
        return turn

    def close(self) -> None:
        """Free the KV cache that the last turn kept, so that another group can have its row."""
        self._thread.to_decoder(partial(self._scheduler.release, self._group, self._episode))
