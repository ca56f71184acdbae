from russet.queues.summary import Summary
from russet.run.folder import RunFolder


def test_a_resuming_run_does_not_read_as_its_last_ending(tmp_path):
    folder = RunFolder(tmp_path)
    (tmp_path / "run.json").touch()
    folder.save_summary(Summary(run="r", state="stopped"))
    with folder.held():
        assert folder.summary().state == "running"
        folder.started()
        assert folder.summary().state == "stopped"
    folder.save_summary(Summary(run="r"))
    assert folder.summary().state == "interrupted"
