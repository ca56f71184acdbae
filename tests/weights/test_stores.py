"""The folder, S3 and R2 stores, against real servers."""

import io

import numpy as np
import pytest

from russet.errors import UserError
from russet.host.redis_server import free_port
from russet.weights.anchors import open_anchor
from russet.weights.config import WeightsSection
from russet.weights.downloads import Missing, download
from russet.weights.publisher import Publisher
from russet.weights.stores import R2_VARIABLES, StoreError, check_writable, default_location, open_store
from tests.support.runs import until
from tests.support.s3 import BUCKET, serving, strict_front


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path, run_id):
    if request.param == "folder":
        return open_store(str(tmp_path / "a folder"), run_id, {})
    return open_store(f"s3://{BUCKET}/some/prefix", run_id, request.getfixturevalue("s3_server"))


def test_objects_are_stored_listed_fetched_by_url_and_deleted(store, tmp_path):
    check_writable(store)
    store.put("a/one", io.BytesIO(b"12345"))
    store.put("ab/two", io.BytesIO(b""))
    download(store.url("a/one"), tmp_path / "copy")
    assert (store.get("a/one"), (tmp_path / "copy").read_bytes()) == (b"12345", b"12345")
    assert store.sizes("a/") == {"a/one": 5}
    store.delete("a/one")
    assert store.sizes("a/") == {}
    with pytest.raises(StoreError):
        store.get("a/one")
    with pytest.raises(Missing) as raised:
        download(store.url("a/one"), tmp_path / "copy")
    assert "Signature" not in str(raised.value)


def test_an_anchor_reaches_a_server_as_strict_as_r2_before_the_head_moves(s3_server, run_id, tmp_path):
    bits = np.random.default_rng(0).integers(0, 1 << 16, 21 << 19, dtype=np.uint16)  # 21 MiB: two parts.
    events, objects = [], []

    def announce(version, retained):
        objects.extend(retained)
        events.append("head")

    with serving(strict_front(s3_server["AWS_ENDPOINT_URL"], events)) as endpoint:
        secrets = ("account", s3_server["AWS_ACCESS_KEY_ID"], s3_server["AWS_SECRET_ACCESS_KEY"], BUCKET)
        environ = dict(zip(R2_VARIABLES, secrets, strict=True)) | {"R2_ENDPOINT_URL": endpoint}
        store = open_store(default_location(environ), run_id, environ)
        publisher = Publisher(store, WeightsSection(), tmp_path, 0, announce, events.append)
        publisher.publish(lambda: [("w", bits)])
        until(lambda: objects or len(events) > 3)
        assert publisher.close()
        download(store.url(objects[0].key), tmp_path / "anchor")
    assert events == ["throttled", "throttled", "completed", "head"]
    assert (open_anchor(tmp_path / "anchor")["w"] == bits).all()


def test_r2s_endpoint_comes_from_the_account():
    url = open_store("r2://", "run", dict(zip(R2_VARIABLES, ("acct", "key", "hidden", "pail"), strict=True))).url("k")
    assert url.startswith("https://acct.r2.cloudflarestorage.com/pail/run/k?")
    assert "%2Fauto%2Fs3%2F" in url
    assert "hidden" not in url


@pytest.mark.parametrize(
    ("location", "environ", "message"),
    [
        ("r2://", {"R2_BUCKET": "b", "R2_ACCOUNT_ID": "a", "R2_ACCESS_KEY_ID": "k"}, "R2_SECRET_ACCESS_KEY"),
        ("s3://bucket", {}, "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"),
        ("s3://", {}, "names no bucket"),
        ("gs://bucket", {}, "not a kind of store"),
    ],
)
def test_a_store_that_is_not_fully_described_is_refused(location, environ, message):
    with pytest.raises(UserError, match=message):
        open_store(location, "run", environ)


def test_a_wrong_secret_and_a_dead_endpoint_name_their_cures(s3_server):
    with pytest.raises(StoreError, match="Check the secret key"):
        check_writable(open_store(f"s3://{BUCKET}", "run", s3_server | {"AWS_SECRET_ACCESS_KEY": "wrong"}))
    with pytest.raises(StoreError, match="Check the endpoint"):
        check_writable(open_store("s3://b", "run", s3_server | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}"}))
