"""How much work a worker asks for."""

from russet.consumers.prefetch import PrefetchDepth


def test_a_quick_worker_prefetches_more_until_it_slows():
    prefetch = PrefetchDepth()
    for tenth in range(10):
        prefetch.note_finished(8, tenth / 10)
    assert [prefetch.slots(16, 8, now) for now in (0.95, 5)] == [16 + 80, 16 + 8]
