"""A run that has used up its prompts goes on with more epochs."""

from russet.producers.stopping import how_to_go_on
from tests.support.runs import russet


def test_a_run_that_used_up_its_prompts_says_to_raise_its_epochs_and_that_works(run):
    path = run.prompts(12)
    run.train(data__path=path)
    first = run.finish()
    assert (first.reason, first.prompts.trained > 0) == ("its prompts are used up", True)
    assert "Raise data.epochs to go on" in run.output(run.trainer)

    run.prompts(13)
    again = russet("train", run.recipe, "--dir", run.dir).stderr
    assert "Raise data.epochs to go on" in again
    assert f"{path} has changed" in again
    run.train(data__epochs=3)
    second = run.finish()
    assert f"{path} has changed" in run.output(run.trainer)
    assert (second.state, second.prompts.enqueued, second.prompts.trained + second.prompts.flat) == ("finished", 36, 36)
    assert second.steps > first.steps
    assert len(set(run.trained_ids())) == len(run.trained_ids()) == second.prompts.trained

    lowered = russet("train", run.recipe, "--dir", run.dir, "--set", "data.epochs=2")
    assert (lowered.returncode, "can only be raised" in lowered.stderr) == (2, True)


def test_a_mix_names_the_epochs_of_each_task_that_has_its_own(run):
    tables = (
        f'[tasks.a]\ndata = "{run.prompts(4, "a.jsonl")}"\n[tasks.b]\ndata.path = "{run.prompts(4, "b.jsonl", 1)}"\n'
    )
    run.recipe.write_text(run.recipe.read_text() + tables + "data.epochs = 1\n")
    run.train()
    run.finish()
    assert "Raise data.epochs and tasks.b.data.epochs to go on" in " ".join(run.output(run.trainer).split())


def test_a_run_whose_prompts_are_all_enqueued_is_not_told_to_raise_its_epochs(run):
    run.train(data__epochs=0, train__steps=1)
    run.wait_for(lambda summary: summary.term)
    run.command("enqueue", run.prompts(4))
    assert how_to_go_on(run.finish()) == "Raise train.steps to go on"
