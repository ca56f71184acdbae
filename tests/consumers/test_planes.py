"""The trainer, both engines and the exports agree, for every architecture and form."""

import shutil

import mlx.core as mx
import mlx_lm
import numpy as np
import peft
import pytest
import torch
import transformers

from russet.consumers.text.engines.choice import load_engine
from russet.models.quantising import Int8Grid
from russet.models.source import ARCHITECTURES
from russet.weights import chain
from russet.weights.anchors import open_anchor, write_source
from russet.weights.config import WeightsSection
from russet.weights.deltas import Delta
from russet.weights.exports import write_adapter, write_model
from russet.weights.planes import PLANES, WeightFormat, digest_of, float32_to_bf16, is_adapter
from russet.weights.publisher import Publisher
from russet.weights.stores import FolderStore
from russet.weights.updates import stage_anchor, stage_deltas
from tests.support.decoding import PROMPT, sample_one_row
from tests.support.learners import batch, learner_for, step
from tests.support.messages import group, sample
from tests.support.tiny import reference_logprobs

FORMS = [(architecture, plane, 0) for architecture in ARCHITECTURES for plane in PLANES]
FORMS += [("llama", "bf16", 4), ("qwen2", "int8g64", 4), ("lfm2_moe", "int8g64", 4)]


def write_plane(path, learner):
    with path.open("wb") as file:
        write_source(file, learner.plane)
    return path


def by_mlx_lm(folder, tokens):
    model, _ = mlx_lm.load(str(folder))
    model.set_dtype(mx.float32)
    logits = model(mx.array([PROMPT + tokens]))[0, len(PROMPT) - 1 : -1]
    return np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))[range(len(tokens)), tokens]


@pytest.mark.parametrize(("architecture", "plane", "rank"), FORMS)
def test_all_agree_after_an_anchor_and_after_deltas(tiny, tmp_path, architecture, plane, rank):
    model, form = tiny(architecture, width=64, tied=architecture != "qwen2"), WeightFormat(plane, rank, 2 * rank)
    learner, store = learner_for(model, tmp_path, plane=plane, lora_rank=rank), FolderStore(tmp_path / "store")
    engines = [load_engine(name, tmp_path / "description", 13, form, "float32") for name in ("torch", "mlx")]
    publisher, wanted = Publisher(store, WeightsSection(), tmp_path, 5, lambda *_: None, pytest.fail), []
    base = open_anchor(tmp_path / "base") if rank else {}
    for version, rate in enumerate([None, 3e-3, 1e-5, 1e-2]):
        if rate:
            step(learner, batch(version), rate)
        publisher.publish(learner.plane)
        publisher.wait_until_read()
        publisher._uploader.submit(int).result()
        link = next(
            each for each in reversed(chain.from_listing(store.sizes("weights/"))) if bool(each.base) == bool(rate)
        )
        for engine in engines:
            shapes = {name: shape for name, shape in engine.shapes.items() if is_adapter(name) == bool(rank)}
            if rate:
                patches = stage_deltas([Delta(store.root / link.key)], shapes, engine.read, link.digest)
            else:
                rest = {name: shape for name, shape in engine.shapes.items() if name not in shapes}
                patches = stage_anchor(store.root / link.key, shapes, link.digest)
                patches += stage_anchor(tmp_path / "base", rest, digest_of(base)) if rank else []
            for patch in patches:
                engine.write(patch)
            tokens, logprobs = sample_one_row(engine)
            np.testing.assert_allclose(logprobs, learner.score(group([sample(tokens)], PROMPT)), atol=2e-4)
        wanted.append(logprobs)
    publisher.close()
    assert wanted[0] != wanted[1] != wanted[3]

    tensors = base | dict(learner.plane())
    kinds = ["model", *(["int8"] if plane == "int8g64" and not rank else [])]
    for kind in kinds:
        write_model(shutil.copytree(tmp_path / "description", tmp_path / kind), tensors, form, kind)
        np.testing.assert_allclose(by_mlx_lm(tmp_path / kind, tokens), logprobs, atol=2e-4)
    np.testing.assert_allclose(reference_logprobs(tmp_path / "model", PROMPT, tokens), logprobs, atol=2e-4)
    if "int8" in kinds:
        loaded, quantised = mx.load(str(write_plane(tmp_path / "anchor.safetensors", learner))), set()
        for name, view in learner.network.weight_views():
            if (stem := name.removesuffix("weight")) + "scales" in loaded:
                scales, biases = (loaded[stem + part].astype(mx.float32) for part in ("scales", "biases"))
                assert np.array_equal(mx.dequantize(loaded[name], scales, biases, 64, 8), view.numpy())
                quantised.add(name)
            else:
                assert view.ndim != 2 or view.shape[1] % 64 or ".gate." in name
        assert "model.embed_tokens.weight" in quantised
        assert not [name for name in quantised if "norm" in name or ".gate." in name]


def test_mlx_never_holds_more_than_the_int8_weights(tiny, tmp_path):
    learner_for(tiny("llama", width=256), tmp_path)
    mx.clear_cache()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    engine = load_engine("mlx", tmp_path / "description", 13, WeightFormat("int8g64"), "bfloat16")
    weights = sum(np.prod(shape) for name, shape in engine.shapes.items() if name.endswith("weight"))
    assert weights < mx.get_peak_memory() - before < 1.2 * weights


def test_a_group_keeps_its_scale_until_a_weight_leaves_its_range():
    weights = torch.randn(50, 128, generator=torch.manual_seed(0)) * torch.logspace(-6, 3, 50)[:, None]
    weights[0], weights[1] = 0, 7.3
    grid = Int8Grid.fit(weights)
    steps = grid.scales.float().repeat_interleave(64, 1)
    assert ((grid.round(weights) - weights).abs() <= 0.501 * steps).all()
    assert grid.refit(weights + steps) is grid.refit(weights - steps) is grid
    weights[20, 70] = 2 * weights[20].max()
    moved = grid.refit(weights)
    assert (moved.scales != grid.scales).nonzero().tolist() == [[20, 1]]
    assert moved.round(weights)[20, 70].item() == pytest.approx(weights[20, 70].item(), rel=0.01)


def test_the_least_nudge_changes_almost_no_code():
    weights = (0.1 * torch.randn(1000, 256, generator=torch.manual_seed(0))).bfloat16().float()
    grid = Int8Grid.fit(weights)
    assert (grid.codes(weights + 1e-7) != grid.codes(weights - 1e-7)).float().mean() < 2e-4


def test_numpy_rounds_to_bfloat16_as_torch_does():
    values = torch.cat([torch.randn(10_000, generator=torch.manual_seed(0)), 1 + torch.arange(8) / 256])
    assert np.array_equal(float32_to_bf16(values.numpy()).view(np.int16), values.bfloat16().view(torch.int16).numpy())


@pytest.mark.parametrize("architecture", ["llama", "lfm2_moe"])
def test_only_adapters_are_published_peft_loads_them_and_the_base_never_changes(tiny, tmp_path, architecture):
    learner = learner_for(model := tiny(architecture, width=64), tmp_path, lora_rank=4)
    base = {name: view.clone() for name, view in learner.network.weight_views() if not is_adapter(name)}
    step(learner, batch())
    assert len({digest_of(dict(learner.plane())) for _ in range(100)}) == 1
    assert {is_adapter(name) for name, _ in learner.plane()} == {True}
    after = dict(learner.network.weight_views())
    assert {torch.equal(after[name], before) for name, before in base.items()} == {True}

    write_adapter(tmp_path, dict(learner.plane()), WeightFormat("bf16", 4, 8), str(model), "local")
    adapted = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(model), tmp_path)
    expected = adapted(torch.tensor([[*PROMPT, 6]])).logits[0, -2].log_softmax(-1)[6].item()
    assert learner.score(group([sample([6])], PROMPT)) == pytest.approx([expected], abs=1e-4)
    assert expected != pytest.approx(reference_logprobs(model, PROMPT, [6])[0], abs=1e-3)
