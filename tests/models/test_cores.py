import pytest
import torch

from russet.models.cpu.cores import Cores
from russet.models.cpu.linear import pack, speed_up


def test_whoever_computes_alone_gets_every_core(tmp_path, monkeypatch):
    threads = [0]
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    (flags := tmp_path / "a:b").write_bytes(b"\1\1")
    trainer, worker = Cores(f"0:8:{flags}"), Cores(f"1:8:{flags}")
    for act in (trainer.take, worker.rest, trainer.take, trainer.take, worker.take, Cores(None).take):
        act()
    assert threads == [0, 4, 8, 4]


def test_the_fast_linear_layer_is_the_plain_one_with_gradients_and_packed():
    torch.manual_seed(0)
    layer, inputs, results = torch.nn.Linear(40, 24), torch.randn(1, 7, 40, requires_grad=True), []
    for _ in range(2):
        output = layer(inputs)
        results.append([output, *torch.autograd.grad(output.square().sum(), [inputs, layer.weight, layer.bias])])
        fast = speed_up(layer) or (results[1:] and [layer])
        if not fast:
            pytest.skip("oneDNN is not used on this processor")
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    pack(fast, memory=3 * layer.weight.nbytes)
    assert layer.packed is None
    pack(fast)
    with torch.no_grad():
        assert layer.packed is not None
        torch.testing.assert_close(layer(inputs), results[0][0], atol=1e-4, rtol=1e-4)
