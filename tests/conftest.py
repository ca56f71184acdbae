import functools
import os
import secrets

import pytest
from hypothesis import settings

# Before torch is imported, here and in every process that a test starts.
os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TOKENIZERS_PARALLELISM": "false"}
for name in [name for name in os.environ if name.startswith(("R2_", "AWS_", "RQ_", "RUSSET_"))]:
    if name != "RUSSET_CACHE":
        del os.environ[name]
os.environ |= {"RUSSET_DEVICE": "cpu", "RUSSET_ENV_FILE": ""}

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Makes a tiny model's folder, once for each set of arguments."""
    from tests.support.tiny import make_model

    return functools.cache(lambda *args, **options: make_model(tmp_path_factory.mktemp("model"), *args, **options))


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory):
    """The oldest Redis that russet supports. Runs that start their own get a current one."""
    from russet.host.programs import install
    from russet.host.redis_server import RedisServer, choose_url

    url, program = choose_url(None), install("redis-server", "=7.0", "redis-server")
    server = RedisServer(url, tmp_path_factory.mktemp("redis") / "log", str(program))
    yield url
    server.close()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    from tests.support.s3 import seaweed

    with seaweed(tmp_path_factory.mktemp("s3")) as variables:
        yield variables


@pytest.fixture
def run_id():
    return f"test-{secrets.token_hex(4)}"


@pytest.fixture
def run(tmp_path, tiny):
    """Drives a run of a tiny model through the real commands."""
    from tests.support.runs import Run

    driver = Run(tmp_path, tiny("llama"))
    yield driver
    driver.close()
