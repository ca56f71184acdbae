"""The state that a run's folder reports."""

from russet.queues.summary import Summary
from russet.run.folder import RunFolder


def test_a_resuming_run_reads_as_running_and_one_with_no_trainer_as_interrupted(tmp_path):
    folder = RunFolder(tmp_path)
    (tmp_path / "run.json").touch()
    folder.save_summary(Summary(run="r", state="stopped"))
    with folder.locked():
        assert folder.summary().state == "running"
        folder.mark_started()
        assert folder.summary().state == "stopped"
    folder.save_summary(Summary(run="r"))
    assert folder.summary().state == "interrupted"
