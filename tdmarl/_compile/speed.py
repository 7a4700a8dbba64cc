"""The options that trade start-up time and rounding for speed."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from tdmarl._utils import has_native_bf16
from tdmarl.errors import check_choice

# Whether to compile. With "trace", graphs run without Inductor, which is enough to vectorise them.
Mode = bool | Literal["trace"]

_BACKENDS: Any = torch.backends
_PRODUCTS = (
    _BACKENDS.cuda.matmul,
    _BACKENDS.cudnn.conv,
    _BACKENDS.cudnn.rnn,
    _BACKENDS.mkldnn.matmul,
)


def product_precisions() -> tuple[str, ...]:
    """The process's settings for fp32 products. Unlike torch's older getter, this never raises."""
    return tuple(each.fp32_precision for each in _PRODUCTS)


def set_product_precisions(values: Sequence[str]) -> None:
    for each, value in zip(_PRODUCTS, values, strict=True):
        if each.fp32_precision != value:
            each.fp32_precision = value


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    if (usual := torch.get_num_threads()) == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(usual)


@contextlib.contextmanager
def no_garbage_collection() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        yield


@dataclass(frozen=True)
class Speed:
    """How models run. `precision` is that of their matrix products; all else is fp32."""

    compile: Mode = False
    precision: str = "fp32"

    def __post_init__(self) -> None:
        check_choice("precision", self.precision, ("fp32", "tf32", "bf16"))

    @contextlib.contextmanager
    def products(self, device: torch.device | None) -> Iterator[None]:
        """Goes round forward and backward passes, and compiled graphs. Only GPUs have TF32."""
        if device is None or device.type != "cuda":
            yield
            return
        with contextlib.ExitStack() as stack:
            stack.callback(set_product_precisions, before := product_precisions())
            if self.precision != "tf32":  # by default, cuDNN uses TF32 where matrix products don't
                set_product_precisions([before[0], "ieee", "ieee", before[3]])
            else:
                # Torch's older switch must agree, unless the user has left that behind already.
                with contextlib.suppress(RuntimeError):
                    older = torch.get_float32_matmul_precision()
                    stack.callback(torch.set_float32_matmul_precision, older)
                    torch.set_float32_matmul_precision("high")
                set_product_precisions(["tf32", "tf32", "tf32", product_precisions()[3]])
            yield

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
