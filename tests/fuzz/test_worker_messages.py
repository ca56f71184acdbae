"""Whatever a worker sends, it costs at most a receipt, and the trainer and every view of the run go on working."""

import io
import math
import time
from dataclasses import replace

import numpy as np
import orjson
import pytest
import safetensors.numpy
import zstandard
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console

from russet.environments.chat import Tokenizer
from russet.environments.protocol import Environment, Episode, Grade, Observation, TaskInfo, checked_results
from russet.environments.token_env import TokenEnv, TokenLimits, Transcript
from russet.environments.traces import episode_turns
from russet.errors import brief
from russet.files.journal import Journal
from russet.models.routing_shape import routing_shape
from russet.monitoring.exporter import _Collector
from russet.monitoring.report import render_report
from russet.monitoring.status import closing_lines, status_view
from russet.monitoring.why import explain_account
from russet.queues.client_channel import Snapshot
from russet.queues.connection import FIELD, connect
from russet.queues.control import SegmentRecord
from russet.queues.keys import Keys
from russet.queues.messages import MAX_WORKER_MESSAGE_BYTES, Heartbeat, Job, Receipt, Unreadable
from russet.queues.routing import Routing
from russet.queues.summary import Account, Score, StepMetrics, Summary, accounts_by_credential
from russet.queues.tasks import ONLY_TASK
from russet.queues.text import TextRecord, prompt_digest
from russet.queues.trainer_channel import TrainerChannel
from russet.queues.verdicts import DROPS, Rejected
from russet.trainer.config import TrainSection
from russet.trainer.control.networks import RunningMoments
from russet.trainer.history import History
from russet.trainer.loop import _step_metrics
from russet.trainer.text.audit import Auditor
from russet.trainer.text.intake import TextIntake
from russet.trainer.text.learner import TextLearner
from tests.support.control import Bench
from tests.support.dispatch import VirtualRun
from tests.support.fuzzing import (
    capped,
    fuzz,
    mutated_arrays,
    mutated_bytes,
    mutated_json,
    nested,
    to_json,
    with_header,
)
from tests.support.learners import learner_for
from tests.support.messages import SPEC, record, sample

WORDS = ["failure", "env_error", "too_long", "outage", "branch", "routing", "length", "stop", "leaving", "progress"]


def leased(intake=None):
    """Return a run with this intake, whose one worker holds a task, and that task."""
    run = VirtualRun(per_step=1)
    if intake:
        run.dispatcher.rules = replace(run.dispatcher.rules, intake=intake)
        run.payload = intake.prepare({})
    run.worker(groups=1).slots = run.dispatcher.rules.intake.group_size
    run.workers["a"].beat()
    run.turn()
    (task,) = run.workers["a"].tasks.values()
    return run, task


def show_everywhere(run, samples=(), **fields):
    """Send the run's summary and receipts over the wire, and make every view but the report. Returns the summary."""
    for _, receipt in run.fleet.unsent_receipts:
        assert len(receipt.encode()) < 10_000
        Receipt.decode(receipt.encode())
    sent = Summary(
        run="test",
        activity="waiting for groups",
        prompts=run.ledger.counts(),
        dropped=run.fleet.dropped,
        workers=[worker.summary(time.time()) for worker in run.fleet.workers.values()],
        work=run.fleet.work,
        recent=run.dispatcher.recent.summary(),
        staleness=run.window.bound.summary(),
        **fields,
    )
    summary = Summary.decode(sent.encode())
    terminal = Console(file=io.StringIO())
    terminal.print(status_view(summary))
    lines = closing_lines(summary, samples, {})
    for account in accounts_by_credential(summary).values():
        lines += explain_account(Account.decode(account.encode()))
    assert "".join([*lines, *terminal.file.getvalue().split("\n")]).isprintable()
    page = generate_latest(_Collector(lambda: Snapshot([summary])))
    assert list(text_string_to_metric_families(page.decode()))
    return summary


def check_report(summary, metrics=(), samples=()):
    """Render the report, which is slow, and check that repeated markup has not got into it."""
    assert b"<b><b>" not in render_report(summary, metrics, samples).encode()


def deliver(rng, run, header, body, learner, render_sample, folder, mutate_body=mutated_arrays):
    """Damage a record and follow it: to a receipt, or through an audit, a step and the history."""
    if rng.random() < 0.5:
        header = mutated_json(rng, header, WORDS)
    else:
        body = mutate_body(rng, body)
    with capped():
        run.dispatcher.on_record("a", header, body, run.now)
    if not (batch := run.dispatcher.take(run.now)):
        assert len(run.verdicts) == 1
        assert run.verdicts[0] in (*DROPS, "flat")
        show_everywhere(run)
        return
    batch.groups[0].prompt["prompt"] = "?"
    (audit,) = learner.verifier.check(batch.groups)
    assert isinstance(audit, bool | Rejected)
    report = learner.step(batch.groups, 0, 0, lambda: None)
    run.dispatcher.settle(batch, report.group_drift, run.now)
    metrics = _step_metrics(1, 1, batch, report, {"wait": 1.0})
    History(folder, render_sample, 0).record_step(metrics, batch.groups)
    steps, samples = (list(Journal(folder / name).rows()) for name in ("metrics.jsonl", "samples.jsonl"))
    check_report(show_everywhere(run, samples, last_step=metrics), steps, samples)


class Lengths(Environment):
    def grade(self, prompt, completion):
        return Grade(len(completion))


class TextRun:
    """The trainer's parts for a tiny model, and a valid record. At a learning rate of 0, it never changes."""

    def __init__(self, model, folder, agent):
        environment = Lengths()
        environment.info = TaskInfo(agent=agent, max_turns=3)
        spec = SPEC.model_copy(update={"max_new_tokens": 6, "env_info": environment.info.model_dump()})
        policy = learner_for(model, folder)
        self.routing = routing_shape(policy.network.config)
        self.intake = TextIntake(spec, lambda _: [1, 3], self.routing)
        self.token_env = TokenEnv(environment, Tokenizer(model), TokenLimits(13, 64, {2}))
        auditor = Auditor(policy, spec, self.token_env, folder / "undo", not_regraded=[ONLY_TASK])
        auditor.after_update(0)
        self.learner = TextLearner(policy, auditor, TrainSection().model_copy(update={"learning_rate": 0.0}))
        self._agent = agent

    def record(self, task):
        def sequence(reward, mask):
            made = sample([4, 5, 6, 7, 2], reward, mask=mask, versions=[(mask.index(True), 0)])
            return replace(made, routing=self._routing(len(task.tokens)), parts={"part": reward})

        mask = [not self._agent, False, True, False, True]
        samples = [replace(sequence(each, mask), branches=[sequence(each, mask)] * self._agent) for each in (0.0, 1.0)]
        made, body = record(samples, task.lease, prompt=prompt_digest(task.tokens))
        return made.encode(), body

    def render_sample(self, experience, index):
        sequences = [
            Transcript(each.tokens.tolist(), each.mask.tolist()) for each in experience.samples[index].sequences
        ]
        turns = episode_turns(self.token_env, sequences)
        return {"completion": turns[-1]["content"], "turns": turns}

    def _routing(self, prompt_tokens):
        if not self.routing:
            return None
        experts = np.tile(np.arange(self.routing.top_k, dtype=np.uint8), (5, self.routing.routers, 1))
        return Routing(prompt=experts[: max(0, prompt_tokens - 1)], sample=experts)


def mutated_routing(rng, body):
    """Damage a record's routing beneath its compression, or else any of its arrays."""
    arrays = safetensors.numpy.load(body)
    if "routing" not in arrays or rng.random() < 0.4:
        return mutated_arrays(rng, body)
    experts = mutated_bytes(rng, zstandard.decompress(arrays["routing"].tobytes())) * rng.choice([1, 1, 1, 100_000])
    return safetensors.numpy.save(arrays | {"routing": np.frombuffer(zstandard.compress(experts), np.uint8)})


@pytest.fixture(
    scope="module",
    params=[("llama", False), ("llama", True), ("qwen3_moe", False), ("qwen3_moe", True)],
    ids=["text", "agent", "routing", "agent-routing"],
)
def text_run(request, tiny, tmp_path_factory):
    architecture, agent = request.param
    parts = TextRun(tiny(architecture), tmp_path_factory.mktemp("text"), agent)
    assert bool(parts.routing) == (architecture != "llama")
    _, task = leased(parts.intake)
    header, body = parts.record(task)
    assert parts.intake.check(TextRecord.decode(header), body, task).useful, "the undamaged record must be valid"
    return parts


@fuzz
def test_a_damaged_text_record_is_dropped_or_trained_on(text_run, tmp_path_factory, rng):
    run, task = leased(text_run.intake)
    folder = tmp_path_factory.getbasetemp()
    deliver(rng, run, *text_run.record(task), text_run.learner, text_run.render_sample, folder, mutated_routing)


@pytest.fixture(scope="module", params=["discrete", "wide"])
def control_run(request):
    bench = Bench("Sides-v0", {"actions": request.param}, control__envs=2, control__segment_steps=12)
    return bench, bench.record()


@fuzz
def test_a_damaged_segment_is_dropped_or_leaves_the_learner_finite(control_run, tmp_path_factory, rng):
    bench, (made, body, _) = control_run
    run, task = leased(bench.intake)
    header = made.model_copy(update={"lease": task.lease, "spec": run.dispatcher.spec_digest}).encode()
    learner = bench.new_learner()
    learner.verifier.after_update(0)
    deliver(rng, run, header, body, learner, lambda *_: {"completion": ""}, tmp_path_factory.getbasetemp())
    agent = learner.agent
    for values in (agent.vector, agent.observation_moments.std, agent.return_moments.std, learner.policy.vector):
        assert np.isfinite(values).all()


@fuzz
def test_a_damaged_heartbeat_is_unreadable_or_costs_no_prompt(rng):
    run, task = leased()
    fields = {"problem": "none", "memory": 1, "engine": "mlx", "host": "here", "features": ["pinning"]}
    run.workers["a"].beat(progress={task.lease: 1}, **fields)
    data = mutated_json(rng, run.fleet.workers["a"].heartbeat.encode(), WORDS)
    with capped():
        try:
            beat = Heartbeat.decode(data[:MAX_WORKER_MESSAGE_BYTES])
        except Unreadable:
            return
        run.dispatcher.on_heartbeat(beat, 1.0)
        jobs = run.planner.plan(1.0, trainer_waiting=True)
    for _, job in jobs:
        Job.decode(job.encode())
    check_report(show_everywhere(run))
    run.dispatcher.tick(1000.0)
    assert run.ledger.counts().waiting == 100
    show_everywhere(run)


@pytest.mark.parametrize(
    "fields",
    [
        *(
            {name: value}
            for name in ("term", "pid", "version", "slots", "pulse", "memory")
            for value in (-1, 2**64 - 1)
        ),
        *({name: "x" * 300} for name in ("worker", "boot", "name", "host", "engine", "release", "spec")),
        {"holding": {"1": -1}},
        {"progress": {"-1": 1}},
        {"features": ["x" * 101]},
    ],
    ids=lambda fields: str(fields)[:20],
)
def test_a_heartbeat_with_a_count_or_a_text_out_of_bounds_is_unreadable(fields):
    valid = Heartbeat(term=1, worker="a", boot="b", name="a").model_dump()
    with pytest.raises(Unreadable, match=next(iter(fields))):
        Heartbeat.decode(orjson.dumps(valid | fields))


@pytest.mark.parametrize("kind", [TextRecord, SegmentRecord, Heartbeat])
def test_a_format_that_is_too_deep_to_print_is_unreadable(kind):
    with pytest.raises(Unreadable, match=r"it has format \[\["):
        kind.decode(to_json({"format": nested(1018)}).encode())


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (TextRecord, {"samples": [{}] * 125_000}),
        (TextRecord, {"samples": [{"versions": [[]] * 125_000}]}),
        (SegmentRecord, {"episodes": [{}] * 125_000}),
    ],
    ids=["samples", "marks", "episodes"],
)
def test_a_header_that_is_full_of_faults_is_read_only_to_the_first(kind, fields):
    with pytest.raises(Unreadable) as raised:
        kind.decode(to_json({"format": 1} | fields).encode())
    assert raised.value.__cause__.error_count() < 20


def test_an_oversized_segment_is_refused_unread_and_the_largest_honest_one_is_not(control_run):
    bench, (made, body, task) = control_run
    arrays = safetensors.numpy.load(body)
    arrays["truncated"] = np.ones_like(arrays["truncated"])
    arrays["final_observations"] = np.concatenate(arrays["observations"][1:])
    assert bench.intake.check(made, safetensors.numpy.save(arrays), task).steps == 24
    empty = {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]}
    with pytest.raises(Rejected, match="more than a segment can fill"):
        bench.intake.check(made, with_header(dict.fromkeys(map(str, range(1000)), empty)), task)


def test_rewards_whose_sum_overflows_are_refused(control_run):
    bench, (made, body, task) = control_run
    arrays = safetensors.numpy.load(body)
    with pytest.raises(Rejected, match="bad_reward"):
        bench.intake.check(made, safetensors.numpy.save(arrays | {"rewards": arrays["rewards"] + 3e38}), task)


def test_an_enormous_value_in_the_very_first_batch_does_not_swamp_the_running_moments():
    rows = np.random.default_rng(0).normal([0, 1e6], [1, 1e5], (100_000, 2)).astype(np.float32)
    rows[0, 0] = 3e38
    moments = RunningMoments(2)
    moments.update(rows)
    assert 1 < moments.std[0] < 4
    assert moments.std[1] == pytest.approx(rows[:, 1].std(dtype=np.float64))


def test_a_figure_that_overflows_leaves_the_summary_readable():
    figures = dict.fromkeys(["loss", "grad_norm", "entropy", "masked_share", "mismatch"], math.inf)
    counts = dict.fromkeys(["step", "version", "reward", "flat_share", "groups", "tokens", "length", "truncated"], 1)
    metrics = StepMetrics(outcomes={}, staleness=0, seconds={}, prompt_ids=[], **figures, **counts)
    scores = [Score(step=1, version=1, score=math.inf, prompts=1)]
    summary = show_everywhere(leased()[0], last_step=metrics, eval=scores)
    assert math.isnan(summary.last_step.loss)
    assert math.isnan(summary.eval[0].score)
    check_report(summary, [orjson.loads(orjson.dumps(metrics.model_dump()))], [])


def test_half_a_surrogate_pair_from_a_grader_can_be_sent():
    episodes = [Episode(["?"], last=False)] * 2
    grade, reply = checked_results(episodes, [Grade(1.0, "a\ud800", {"b\udcff": 1.0}), Observation("c\ud800")])
    graded = replace(sample(), outcome=grade.outcome, parts=grade.rewards)
    made = TextRecord.decode(record([graded], detail=brief(ValueError("d\ud800")))[0].encode())
    assert (made.samples[0].outcome, made.samples[0].parts, reply.text, made.detail) == ("a?", {"b?": 1.0}, "c?", "d?")


def test_unreadable_heartbeats_are_warned_of_once(redis_url, run_id, caplog):
    client = connect(redis_url)
    for data in (b'{"format": 2}', b"\xff"):
        client.xadd(Keys(run_id).heartbeats("ada"), {FIELD: data})
    assert not TrainerChannel(client, run_id, 1).receive([], ["ada"]).heartbeats
    (warning,) = caplog.messages
    assert warning.startswith("A worker of ada is ignored, since the trainer cannot read a heartbeat: it has format 2")
