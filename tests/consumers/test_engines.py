"""The behaviour that every engine must have."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from russet.consumers.text.engines.protocol import SamplingParams
from russet.models.source import ARCHITECTURES
from russet.weights.anchors import write_anchor
from russet.weights.deltas import Delta, DeltaWriter
from russet.weights.planes import digest_of
from russet.weights.updates import WrongTensors, stage_anchor, stage_deltas
from tests.support.decoding import (
    LONG,
    SHORT,
    decode,
    decode_a_changing_batch,
    resume_beside_other_rows,
    task,
    trainer_logprobs,
)
from tests.support.rollouts import DrivenRollouts, ungraded
from tests.support.tiny import reference_logprobs


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_log_probabilities_are_the_trainers_while_rows_come_and_go(load, tiny, architecture):
    engine, network = load(tiny(architecture, tied=architecture != "qwen2"))
    assert decode_a_changing_batch(engine, network).max() < 1e-3


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_a_template_is_computed_once_for_prompts_that_come_one_by_one(load, tiny, monkeypatch, architecture):
    engine, network = load(tiny(architecture))
    template, counts = LONG * 3, []
    embedding = type((engine._network._model if hasattr(engine, "_network") else engine._model).model.embed_tokens)
    plain = embedding.__call__
    monkeypatch.setattr(embedding, "__call__", lambda own, ids: counts.append(ids.shape[-1]) or plain(own, ids))
    endings = [[5, 6], [7], [8, 9, 9], [8, 9], [8, 9], [4]]
    prompts, computed = [template + ending for ending in endings] + [template[:20], [3], template], []
    for lease, prompt in enumerate(prompts):
        counts.clear()
        rows = decode(engine, [task(lease, prompt, length=3)], stop_ids=())[lease]
        computed.append(counts[0])
        for row in rows:
            np.testing.assert_allclose(row.logprobs, trainer_logprobs(network, prompt, row), atol=1e-3)
    assert computed[0] > len(template)
    assert max(computed[2:6]) <= 3


def test_copies_are_computed_once_until_they_differ(load, tiny):
    engine, _ = load(tiny("lfm2"))
    sampling, continuations = (
        SamplingParams(np.ones(4, np.float32), np.full(4, 0.5, np.float32)),
        [[5, 6, 7], [5, 6, 8], [5, 9, 7], [5, 6, 7]],
    )
    engine.admit([SHORT], [4], sampling)
    for tokens, slots in zip(zip(*continuations, strict=True), [1, 2, 3], strict=True):
        sampled = engine.step(tokens, sampling)
        assert len(engine._cache.slots) == slots
    for tokens, token, logprob in zip(continuations, sampled.tokens, sampled.logprobs, strict=True):
        assert logprob == pytest.approx(reference_logprobs(tiny("lfm2"), SHORT + tokens, [token])[0], abs=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_a_parked_row_resumes_beside_other_rows_with_the_trainers_log_probabilities(load, tiny, architecture):
    engine, network = load(tiny(architecture))
    assert resume_beside_other_rows(engine, network).max() < 1e-3


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_a_short_prompt_is_the_same_alone_and_beside_a_long_one(load, tiny, architecture):
    engine, _ = load(tiny(architecture))
    for alone, beside in zip(decode(engine, [task(0)])[0], decode(engine, [task(1, LONG), task(0)])[0], strict=True):
        assert alone.tokens == beside.tokens
        np.testing.assert_allclose(alone.logprobs, beside.logprobs, atol=1e-4)


@pytest.mark.parametrize(("architecture", "rope"), [("llama", "default"), ("qwen2", "default"), ("llama", "llama3")])
def test_rope_settings_saved_by_transformers_5_hold_over_512_tokens(load, tiny, architecture, rope):
    folder, prompt = tiny(architecture, spread=0.3, rope=rope), np.random.default_rng(0).integers(3, 13, 504).tolist()
    assert '\n  "rope_theta"' not in (folder / "config.json").read_text()
    (row,) = decode(load(folder)[0], [task(0, prompt, samples=1)], stop_ids=())[0]
    np.testing.assert_allclose(row.logprobs, reference_logprobs(folder, prompt, row.tokens, 0.6), atol=1e-3)


def test_tokens_are_drawn_as_often_as_their_reported_probabilities(load, tiny):
    uniforms = np.linspace(0, 1, 500, endpoint=False, dtype=np.float32)
    sampled = load(tiny("llama"))[0].admit([SHORT], [500], SamplingParams(np.full(500, 0.6, np.float32), uniforms))
    reported = dict(zip(sampled.tokens, np.exp(sampled.logprobs), strict=True))
    assert len(reported) == 13
    for token, probability in reported.items():
        assert sampled.tokens.count(token) / 500 == pytest.approx(probability, abs=0.003)


def test_evaluation_is_greedy_beside_sampled_rows(load, tiny):
    engine, _ = load(tiny("llama"))
    done = decode(engine, [task(0), task(1, samples=1, length=1, evaluation=True)])
    each = [reference_logprobs(tiny("llama"), SHORT, [token])[0] for token in range(13)]
    assert done[1][0].tokens == [np.argmax(each)]
    assert done[1][0].logprobs == pytest.approx([max(each)], abs=1e-4)
    assert len({tuple(row.tokens) for row in done[0]}) > 1


def test_ids_that_have_no_token_are_left_out_on_both_sides(load, tiny):
    engine, network = load(tiny("llama", logits=128), vocabulary=100)
    rows = decode(engine, [task(0, samples=16, length=16)], stop_ids=())[0]
    assert 90 < max(token for row in rows for token in row.tokens) < 100
    np.testing.assert_allclose(rows[0].logprobs, trainer_logprobs(network, SHORT, rows[0]), atol=1e-3)


def test_a_flat_models_samples_all_differ_in_a_thread_across_jobs_and_workers(load, tiny):
    def sampled(leases):
        done = decode(load(tiny("llama", spread=0.0))[0], [task(n, samples=8) for n in leases], stop_ids=())
        return [tuple(row.tokens) for rows in done.values() for row in rows]

    with ThreadPoolExecutor(1) as pool:
        assert len({*pool.submit(sampled, [0, 1]).result(), *pool.submit(sampled, [2]).result()}) == 24


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_a_delta_lands_between_steps_and_leaves_no_stale_prefix(load, tiny, tmp_path, architecture, dtype):
    engine, network = load(tiny(architecture), dtype=dtype)
    decode(engine, [task(9, length=30)], stop_ids=())  # Long enough for the torch engine to pack its weights.
    before, old = decode(engine, [task(0)])[0], dict(network.plane())
    with torch.no_grad():
        for index, parameter in enumerate(network.parameters.values()):
            parameter.view(-1)[:: 1 + 20 * (index % 2)] *= -0.5
    new, writer = dict(network.plane()), DeltaWriter()
    for index, name in enumerate(sorted(new)):
        writer.add(index, old[name].reshape(-1), new[name].reshape(-1))
    (tmp_path / "delta").write_bytes(writer.finish(digest_of(old), digest_of(new)))

    rollouts = DrivenRollouts(engine, ungraded(), 0.6, 8)
    rollouts.add([task(1)])
    rollouts.advance_until(rollouts.started)
    with ThreadPoolExecutor(1) as pool:
        staged = pool.submit(stage_deltas, [Delta(tmp_path / "delta")], engine.shapes, engine.read, digest_of(new))
    for patch in staged.result():
        engine.write(patch)
    with rollouts:
        finished = rollouts.finish(version=1)
    assert (finished[0].first_version, finished[0].last_version) == (0, 1)
    assert all((engine.read(name) == bits.reshape(-1)).all() for name, bits in new.items())

    after = decode(engine, [task(0)])[0]
    assert [row.logprobs for row in after] != [row.logprobs for row in before]
    for row in after:
        tolerance = 1e-3 if dtype == "float32" else 0.1
        np.testing.assert_allclose(row.logprobs, trainer_logprobs(network, SHORT, row), atol=tolerance)


def test_bfloat16_logits_get_a_float32_softmax(load, tiny):
    engine, _ = load(tiny("llama"), dtype="bfloat16")
    sampled = engine.admit(
        [SHORT], [200], SamplingParams(np.ones(200, np.float32), np.linspace(0, 0.999, 200, dtype=np.float32))
    )
    reported = dict(zip(sampled.tokens, sampled.logprobs, strict=True))
    assert len(reported) == 13
    assert np.exp(list(reported.values())).sum() == pytest.approx(1, abs=1e-5)


def test_an_unknown_tensor_name_is_an_error(load, tiny, tmp_path):
    engine, network = load(tiny("llama"))
    tensors = dict(network.plane()) | {"lm_head.weight": np.zeros((13, 32), np.uint16)}
    with (tmp_path / "anchor").open("wb") as file:
        write_anchor(file, {name: bits.shape for name, bits in tensors.items()}, tensors.values(), "")
    with pytest.raises(WrongTensors, match=r"lm_head\.weight"):
        stage_anchor(tmp_path / "anchor", engine.shapes, digest_of(tensors))


def test_200_jobs_and_an_allocation_error_leave_memory_level(load, tiny):
    engine, _ = load(tiny("llama"))
    step, sizes = engine.step, []

    def failing_once(tokens, sampling):
        stored = engine._cache
        held = itertools.chain(*(stored.keys_values.values() if hasattr(stored, "keys_values") else stored.state))
        sizes.append(sum(each.nbytes for each in held))
        if len(sizes) == 20:
            raise MemoryError("made to fail")
        return step(tokens, sampling)

    engine.step = failing_once
    done = decode(engine, [task(lease, samples=2, length=2 + lease % 5) for lease in range(200)], rows=8)
    assert sorted(done) == list(range(200))
    assert max(sizes[-100:]) <= max(sizes[:20])
