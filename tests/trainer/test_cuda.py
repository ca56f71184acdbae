"""What only a GPU can show."""

import numpy as np
import pytest
import torch

from russet.consumers.text.engines.choice import load_engine
from russet.weights.anchors import open_anchor
from russet.weights.planes import WeightFormat
from russet.weights.updates import Patch
from tests.consumers.test_planes import PROMPT, drawn
from tests.support.learners import batch, learner_for, step
from tests.support.messages import group, sample

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize(
    ("architecture", "plane", "rank"), [("llama", "bf16", 0), ("lfm2_moe", "int8g64", 0), ("qwen3", "int8g64", 4)]
)
def test_a_gpu_gives_the_cpus_gradient_and_its_engine_agrees(
    tiny, tmp_path, monkeypatch, architecture, plane, rank, offload
):
    settings = {"plane": plane, "lora_rank": rank, "offload_optimizer": offload, "kl_budget": 0.2}
    cpu, gpu = (learner_for(tiny(architecture, width=64), tmp_path, device, **settings) for device in ("cpu", "cuda"))
    gpu.prove_fit(20, 12)
    assert step(gpu, batch())[0].grad_norm == pytest.approx(step(cpu, batch())[0].grad_norm, rel=0.1)
    assert {master.device.type for master in gpu.masters.values.values()} == {"cpu" if offload else "cuda"}

    monkeypatch.setenv("RUSSET_DEVICE", "cuda")
    engine = load_engine("torch", tmp_path / "description", 13, WeightFormat(plane, rank, 2 * rank))
    for name, bits in ((open_anchor(tmp_path / "base") if rank else {}) | dict(gpu.plane())).items():
        engine.write(Patch(name, None, bits.reshape(-1)))
    tokens, logprobs = drawn(engine)
    assert np.abs(gpu.score(group([sample(tokens)], PROMPT)) - logprobs).mean() < 0.05


def test_a_real_allocation_failure_halves_the_micro_batch(tiny, tmp_path):
    learner = learner_for(tiny("llama", width=256), tmp_path, "cuda", micro_batch_tokens=1 << 18)
    torch.cuda.set_per_process_memory_fraction((512 << 20) / torch.cuda.mem_get_info()[1])
    try:
        learner.prove_fit(100, 900)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert 1000 <= learner.budget < 1 << 18
