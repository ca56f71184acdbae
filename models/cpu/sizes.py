"""The work sizes that suit a CPU. `russet.models.devices.WorkSizes` says what each one limits."""

ATTENTION_BLOCK = 128
"""A call costs a CPU little, compared with the masked-out scores that a larger block would compute."""
LOGITS_PER_SLICE = 1 << 21
"""Few enough to stay in the processor's cache."""
USEFUL_MICRO_BATCH = 1024
"""A larger micro-batch only takes more memory."""
