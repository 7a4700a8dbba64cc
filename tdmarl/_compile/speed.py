"""The options that trade start-up time and rounding for speed."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from tdmarl._utils import has_native_bf16
from tdmarl.errors import check_choice


@dataclass(frozen=True)
class Speed:
    """How models run. `precision` is that of their matrix products; all else is fp32."""

    compile: bool = False
    precision: str = "fp32"

    def __post_init__(self) -> None:
        check_choice("precision", self.precision, ("fp32", "tf32", "bf16"))

    @contextlib.contextmanager
    def products(self, device: torch.device | None) -> Iterator[None]:
        """Goes round forward and backward passes, and compiled graphs. Only GPUs have TF32."""
        if self.precision != "tf32" or device is None or device.type != "cuda":
            yield
            return
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high")
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(before)

    def autocast(self, device: torch.device | None) -> Any:
        kind = "cpu" if device is None else device.type
        if self.precision != "bf16" or (kind == "cpu" and not cpu_has_bf16()):
            return contextlib.nullcontext()
        return torch.autocast(kind, torch.bfloat16, cache_enabled=False)


@functools.cache
def cpu_has_bf16() -> bool:
    """Warns, once, if it hasn't."""
    if has_native_bf16():
        return True
    warnings.warn(
        "this CPU has no bf16 instructions, so the networks run in fp32, which is faster on it",
        stacklevel=2,
    )
    return False
