"""Routes through the version chain, and when anchors are added and pruned."""

from russet.weights.chain import StoredObject, anchor_due, from_listing, obsolete, route


def digest(version):
    return f"{version:032x}"


def anchor(version):
    return StoredObject(version=version, digest=digest(version), bytes=100)


def delta(version, size=30):
    return StoredObject(version=version, digest=digest(version), base=digest(version - 1), bytes=size)


CHAIN = [anchor(0), *map(delta, range(1, 6)), anchor(5), delta(6)]


def test_a_worker_takes_the_cheaper_route():
    assert route(CHAIN, digest(4), 6) == [delta(5), delta(6)]
    assert route(CHAIN, digest(0), 6) == route(CHAIN, None, 6) == route(CHAIN, digest(99), 6) == [anchor(5), delta(6)]
    assert route(CHAIN, digest(6), 6) == []
    assert route(CHAIN, None, 2) == [anchor(0), delta(1), delta(2)]


def test_a_gap_or_an_unknown_version_has_no_route():
    assert route([anchor(0), delta(2)], None, 2) is None
    assert route(CHAIN, None, 7) is None


def test_an_anchor_is_due_by_count_or_by_weight():
    assert not anchor_due([anchor(0), delta(1), delta(2)], every=3)
    assert anchor_due([anchor(0), delta(1), delta(2)], every=2)
    assert anchor_due([anchor(0), delta(1, 101)], every=50)


def test_pruning_leaves_a_route_to_every_version_that_it_keeps():
    kept = [stored for stored in CHAIN if stored not in obsolete(CHAIN, keep_anchors=1)]
    assert {stored.version for stored in kept} == {5, 6}
    assert all(route(kept, None, stored.version) for stored in kept)
    assert obsolete(CHAIN, keep_anchors=2) == []


def test_a_listing_gives_the_chain_back():
    assert set(from_listing({stored.key: stored.bytes for stored in CHAIN} | {"weights/notes.txt": 1})) == set(CHAIN)
