"""The fork servers that start most of the suite's processes."""

import os
from importlib.util import find_spec

import psutil
import pytest

from tests.support import processes
from tests.support.fork_server import PRELOADED


@pytest.fixture
def start(tmp_path):
    """Yield a function that starts a command as `Run` does. Skip the test where there are no fork servers."""
    if processes.SOCKETS_VARIABLE not in os.environ:
        pytest.skip("every process is fresh here")
    with (tmp_path / "log").open("wb") as log:
        yield lambda program, *arguments, **variables: processes.start(
            [processes.BIN / program, *arguments], os.environ | variables, tmp_path, log, log
        )


@pytest.mark.slow
def test_every_preloaded_module_exists_and_none_starts_a_thread(start):
    assert [name for names in PRELOADED.values() for name in names if not find_spec(name)] == []
    for command, engine in [("info", ""), ("worker", "mlx"), ("worker", "torch")]:
        assert start("rq", command, "--help", RUSSET_ENGINE=engine).wait(100) == 0
    pytest_process = psutil.Process().parent() if "PYTEST_XDIST_WORKER" in os.environ else psutil.Process()
    servers = [child for child in pytest_process.children() if "tests.support.fork_server" in child.cmdline()]
    assert [server.num_threads() for server in servers] == [1] * len(PRELOADED)


def test_a_command_is_forked_unless_it_changes_a_variable_that_is_read_at_startup(start):
    forked = start("russet", "stop")
    fresh = start("russet", "stop", HF_HUB_OFFLINE="yes")
    assert [isinstance(each, processes.ForkedProcess) for each in (forked, fresh)] == [True, False]
    assert (forked.wait(100), fresh.wait(100)) == (2, 2)
