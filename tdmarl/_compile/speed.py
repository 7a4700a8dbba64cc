"""The options that trade start-up time and rounding for speed."""

import contextlib
import functools
import platform
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from tdmarl.errors import check_choice


@dataclass(frozen=True)
class Speed:
    """How models run. In bf16, matrix products are; weights and all that follows them are fp32."""

    compile: bool = False
    precision: str = "fp32"

    def __post_init__(self) -> None:
        check_choice("precision", self.precision, ("fp32", "bf16"))

    def autocast(self, device: torch.device | None) -> Any:
        kind = "cpu" if device is None else device.type
        if self.precision == "fp32" or (kind == "cpu" and not cpu_has_bf16()):
            return contextlib.nullcontext()
        return torch.autocast(kind, torch.bfloat16, cache_enabled=False)


@functools.cache
def cpu_has_bf16() -> bool:
    """Warns, once, if it hasn't."""
    on_x86 = platform.machine() in ("x86_64", "AMD64")
    # On x86, oneDNN also says yes where it only emulates bf16.
    if torch.cpu._is_avx512_bf16_supported() if on_x86 else _onednn_has_bf16():
        return True
    warnings.warn(
        "this CPU has no bf16 instructions, so the networks run in fp32, which is faster on it",
        stacklevel=2,
    )
    return False


def _onednn_has_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
