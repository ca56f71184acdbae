"""Choosing where torch computes, and in what precision."""

import os

import torch

from russet.errors import UserError, brief


def best_device() -> torch.device:
    """CUDA, MPS or the CPU, whichever is there, unless RUSSET_DEVICE names one."""
    if name := os.environ.get("RUSSET_DEVICE"):
        try:
            return torch.empty(0, device=name).device
        except (RuntimeError, AssertionError) as error:
            raise UserError(f"RUSSET_DEVICE={name} cannot be used: {brief(error)}. Try cpu, mps or cuda:0.") from error
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def compute_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware does it natively. On most CPUs it is several times slower than float32."""
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float32


def one_thread_only(device: torch.device) -> bool:
    """torch's MPS back end can crash when two threads use it at once."""
    return device.type == "mps"


def out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an exception class for it."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        sign in str(error) for sign in ("out of memory", "can't allocate memory")
    )
