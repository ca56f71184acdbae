"""A machine whose NVIDIA GPU the installed torch cannot use, played by a stand-in for nvidia-smi."""

import pytest
import torch

from russet.errors import UserError
from russet.models.devices import best_device


@pytest.fixture
def driver_lists(tmp_path, monkeypatch):
    """Return a function that makes nvidia-smi print a line, on a machine whose torch is for CUDA 13 and sees no GPU."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.delenv("RUSSET_DEVICE")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(line):
        program = tmp_path / "nvidia-smi"
        program.write_text(f"#!/bin/sh\necho '{line}'\n")
        program.chmod(0o755)

    return install


@pytest.mark.parametrize(
    ("listing", "cure"),
    [
        ("NVIDIA GeForce RTX 4080, 552.22, 8.9", "install torch --index-url .*/cu126"),
        ("Tesla V100, 580.65, 7.0", "install torch --index-url .*/cu126"),
        ("NVIDIA GeForce RTX 5090, 572.16, 12.0", "Update the NVIDIA driver to 580"),
        ("Tesla T4, 470.82", "Update the NVIDIA driver to 580"),
        ("NVIDIA H100, 580.65, 9.0", "check CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_gpu_that_torch_cannot_use_stops_the_program_with_a_cure(driver_lists, listing, cure):
    driver_lists(listing)
    with pytest.raises(UserError, match=f"{listing.partition(',')[0]}.*{cure}.*RUSSET_DEVICE=cpu"):
        best_device()


@pytest.mark.parametrize("choice", [("RUSSET_DEVICE", "cpu"), ("CUDA_VISIBLE_DEVICES", "")])
def test_the_cpu_can_be_chosen_on_purpose(driver_lists, monkeypatch, choice):
    driver_lists("NVIDIA GeForce RTX 4080, 552.22, 8.9")
    monkeypatch.setenv(*choice)
    assert best_device().type == "cpu"


def test_a_machine_with_no_driver_or_no_card_uses_its_cpu(driver_lists):
    assert best_device().type == "cpu"
    driver_lists("No devices were found")
    assert best_device().type == "cpu"
