"""The one cache of graphs, and the loop that repeats a graph."""

import functools
import platform
import shutil
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, fx

from tdmarl._compile.buffers import Call, with_kept_buffers
from tdmarl._compile.cpu import FASTER, PRODUCTS
from tdmarl._compile.foreign import FOREIGN
from tdmarl._compile.sections import Kernel, calls, in_sections
from tdmarl._compile.speed import no_garbage_collection, product_precisions
from tdmarl._compile.tracer import EXCHANGE, Untraceable
from tdmarl._compile.vmapping import functional, vmapped
from tdmarl._utils import compile_graph, compiler_names, generated_module
from tdmarl.errors import UsageError

_CACHE: dict[Hashable, "Code"] = {}
_OPTIONS: dict[str, object] = dict.fromkeys(
    ("size_asserts", "alignment_asserts", "scalar_asserts"), False
)
_ON_A_CPU: dict[str, object] = {
    "pattern_matcher": False,  # its patterns would undo the choices of `cpu.py`
}
if platform.machine() == "x86_64":  # test builds for each instruction set would take ten seconds
    _ON_A_CPU["cpp.vec_isa_ok"] = True
_WITHOUT_PHYSICS = {
    "cpp.enable_floating_point_contract_flag": "fast",
    "cpp.enable_tiling_heuristics": False,  # they leave a loss's loops over short rows scalar
}


class Build(NamedTuple):
    """How a graph is made ready to run.

    Attributes:
        compiled: by Inductor. Otherwise its operators are called one by one.
        exact: `a * b + c` is rounded twice, as in eager code. Physics stays closer to that.
        runs: the number of runs that it serves at once, or `None` for one without that dimension.
    """

    compiled: bool
    exact: bool
    runs: int | None = None


class Code:
    """A graph that reads no value, draws nothing and writes to none of its inputs.

    Its inputs are the `carried` ones, then some fixed ones, and then `by_step` ones. Its first
    `lasting` outputs are wanted from the last step, and the others from every step. The first
    `carried` outputs are the next step's inputs.
    """

    def __init__(self, module: fx.GraphModule, carried: int, by_step: int, lasting: int) -> None:
        self._module, self.carried, self.by_step, self.lasting = module, carried, by_step, lasting
        self.has_exchanges, self.has_foreign_calls = calls(module, EXCHANGE), calls(module, FOREIGN)
        self._kernels: dict[Hashable, Kernel] = {}

    def kernel(self, build: Build, inputs: Sequence[Tensor]) -> Kernel:
        """One step, for inputs like these. It is built at the first call."""
        key = build, torch.get_num_threads(), product_precisions()
        if key not in self._kernels:
            start = len(inputs) - self.by_step
            examples = [(x[0] if i >= start else x).detach().clone() for i, x in enumerate(inputs)]
            module = self._module
            if build.runs is not None:
                module = vmapped(module, examples, PRODUCTS if build.compiled else None)
            if build.compiled or self.has_exchanges:
                compiler = functools.partial(_compiled, build)
                pure = functional(module, examples, FASTER if build.compiled else None)
                self._kernels[key] = in_sections(pure, examples, compiler)
            else:
                self._kernels[key] = module.forward
        return self._kernels[key]

    def repeat(
        self, kernel: Kernel, inputs: Sequence[Tensor], counts: Sequence[int], dim: int
    ) -> list[Tensor]:
        """The lasting outputs after each of `counts` steps; then the others, stacked on `dim`."""
        start, carried, lasting = len(inputs) - self.by_step, self.carried, self.lasting
        state, fixed = inputs[:carried], inputs[carried:start]
        columns = [x.unbind() for x in inputs[start:]]
        ends, steps = list[Tensor](), []
        if isinstance(kernel, _Generated):
            kernel = kernel.for_a_loop()
        for t in range(counts[-1]):
            outputs = kernel(*state, *fixed, *[column[t] for column in columns])
            state = outputs[:carried]
            steps.append(outputs[lasting:])
            if t + 1 in counts:
                ends += outputs[:lasting]
        return ends + [torch.stack(x, min(dim, x[0].ndim)) for x in zip(*steps, strict=True)]


def code_for(module: fx.GraphModule, inputs: Sequence[Tensor], *wiring: int) -> Code:
    """Traces often differ only in which tensors their inputs are. Those share their `Code`."""
    identity = module.code, *wiring, *((x.shape, x.dtype, x.device) for x in inputs)
    if identity not in _CACHE:
        _CACHE[identity] = Code(module, *wiring)
    return _CACHE[identity]


def compile_count() -> int:
    """How many distinct graphs this process has traced."""
    return len(_CACHE)


def _compiled(build: Build, module: fx.GraphModule, inputs: list[Tensor]) -> Kernel:
    if not build.compiled:
        return module.forward
    on_a_cpu = _ON_A_CPU | ({} if build.exact else _WITHOUT_PHYSICS)
    return inductor(module, inputs, _OPTIONS | (on_a_cpu if all(x.is_cpu for x in inputs) else {}))


def inductor(module: fx.GraphModule, inputs: list[Tensor], settings: dict[str, object]) -> Kernel:
    """Inductor keeps what it compiles on disk, in `TORCHINDUCTOR_CACHE_DIR`."""
    try:
        # Searching Inductor's many small objects for garbage would add a twentieth to its time.
        with torch.no_grad(), torch.autocast("cpu", enabled=False), no_garbage_collection():
            kernel = compile_graph(module, inputs, settings)
    except Exception as error:
        raise Untraceable(f"Inductor fails on it ({str(error).strip().splitlines()[0]})") from error
    generated = generated_module(kernel) if all(x.is_cpu for x in inputs) else None
    allocate = None if generated is None else with_kept_buffers(generated)
    if allocate is None or not _are_same(_Generated(allocate)(*inputs), kernel(*inputs)):
        return kernel  # the wrappers round Inductor's code do something, so they must stay
    return _Generated(allocate)


def _are_same(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    return len(ours) == len(theirs) and all(
        (a.shape, a.dtype) == (b.shape, b.dtype) and a.isclose(b, equal_nan=True).all()
        for a, b in zip(ours, theirs, strict=True)
    )


@dataclass(frozen=True)
class _Generated:
    """A kernel that calls Inductor's code for a CPU directly."""

    allocate: Callable[[], Call]

    def for_a_loop(self) -> Kernel:
        call = self.allocate()
        return lambda *inputs: call([*inputs])

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self.allocate()([*inputs])


def has_compiler() -> bool:
    return any(map(shutil.which, compiler_names()))


def check_compiler() -> None:
    if not has_compiler():
        raise UsageError(
            f"compiling needs a C++ compiler, and {compiler_names()[-1]} isn't installed; install "
            "one (on Debian: apt install g++), name it in CXX, or set compile to false"
        )
