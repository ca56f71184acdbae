"""Whole runs that mix release 0.1.0's real processes with this version's."""

import signal

LIST_IMPORTS = {"PYTHONPROFILEIMPORTTIME": "1"}
# Only 0.1.0 has these modules, so a process that lists one is running that release.
OLD_TRAINER_MODULE = "russet.launch\n"
OLD_WORKER_MODULE = "russet.consumers.link\n"


def test_a_run_that_the_first_release_began_resumes_and_trains_on_the_groups_of_its_worker(run, first_release):
    count = 240
    old = first_release | LIST_IMPORTS
    todays_env = run.env
    run.env = todays_env | old
    old_trainer = run.train("--workers", 0, data__path=run.prompts(count))
    first_worker = run.worker("before", "mlx", RUSSET_GROUPS="8", **old)
    run.wait_for(lambda summary: summary.steps >= 3)
    old_trainer.send_signal(signal.SIGTERM)
    stopped = run.finish(status=128 + signal.SIGTERM)
    assert OLD_TRAINER_MODULE in run.output(old_trainer)
    assert (stopped.state, first_worker.wait(30)) == ("stopped", 0)
    assert stopped.prompts.waiting > 0
    trained_before = run.trained_ids()

    run.env = todays_env
    (run.dir / "worker.env").unlink()  # So that the next worker waits for the new trainer's.
    run.train("--workers", 0)
    second_worker = run.worker("after", "mlx", RUSSET_GROUPS="8", **old)
    finished = run.finish()
    assert f"Resuming at step {stopped.steps}:" in run.output(run.trainer)
    assert OLD_WORKER_MODULE in run.output(second_worker)
    assert (finished.state, finished.term, second_worker.wait(30)) == ("finished", 2, 0)

    trained, counts = run.trained_ids(), finished.prompts
    (contributor,) = (worker for worker in finished.workers if worker.name == "after")
    assert trained[: len(trained_before)] == trained_before
    assert contributor.receipts["trained"] == len(trained) - len(trained_before) > 0
    assert len(trained) == len(set(trained)) == counts.trained
    assert counts.trained + counts.flat == counts.enqueued == count
    assert max(run.fresh_mismatches()) < 1e-3
