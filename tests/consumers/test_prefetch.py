"""How much work a worker asks for."""

from russet.consumers.prefetch import PrefetchDepth


def test_a_quick_worker_prefetches_more_until_it_slows():
    prefetch = PrefetchDepth()
    for tenth in range(10):
        prefetch.note_finished(8, tenth / 10)
    assert [prefetch.slots(16, 8, now) for now in (0.95, 6)] == [16 + 80, 16 + 8]


def test_a_worker_that_runs_dry_for_a_moment_asks_for_no_less():
    prefetch = PrefetchDepth()
    for now, samples in ((0.0, 24), (0.5, 24), (2.0, 16)):
        prefetch.note_finished(samples, now)
    assert [prefetch.slots(8, 8, now) for now in (2.1, 6, 8)] == [8 + 48, 8 + 16, 8 + 8]
