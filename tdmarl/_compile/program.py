"""A finished trace, compiled and ready to run."""

import platform
import shutil
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from tdmarl._compile.coroutines import lockstep
from tdmarl._compile.cuda import Replayed, can_replay
from tdmarl._compile.sections import Kernel, compile_in_sections
from tdmarl._compile.speed import product_precisions
from tdmarl._compile.tracer import Tracer, Untraceable, active_tracer
from tdmarl._utils import compile_graph, compiler_names
from tdmarl.errors import UsageError

_KERNELS: dict[tuple[Any, ...], Kernel] = {}  # traces often differ only in what their inputs are
_OPTIONS = dict.fromkeys(("size_asserts", "alignment_asserts", "scalar_asserts"), False)
_ON_A_CPU: dict[str, Any] = {"pattern_matcher": False}  # its patterns would undo `CpuKernels`
if platform.machine() == "x86_64":  # test builds for each instruction set would take ten seconds
    _ON_A_CPU["cpp.vec_isa_ok"] = True
_FUSED_PRODUCTS = {"cpp.enable_floating_point_contract_flag": "fast"}
_CALLS_ALONE = 100  # in a lockstep, most graphs only run as parts of a `Loop`'s, and need no kernel


def compiles() -> bool:
    """A lockstep needs traces, even if it doesn't compile them."""
    return (together := lockstep()) is None or together.compiles


def warn_once(message: str) -> None:
    """Once for all runs of a lockstep."""
    together = lockstep()
    if together is None or message not in together.shared:
        warnings.warn(message, stacklevel=3)
    if together is not None:
        together.shared[message] = None


def check_compiler() -> None:
    names = compiler_names()
    if compiles() and not any(map(shutil.which, names)):
        raise UsageError(
            f"compiling needs a C++ compiler, and {names[-1]} isn't installed; install one "
            "(on Debian: apt install g++), name it in CXX, or set compile to false"
        )


def compile_count() -> int:
    """How many graphs this process has compiled, or loaded from the cache."""
    return len(_KERNELS)


class Program:
    """Call it with tensors like `arguments`. Other tensors that the code read are held as they are.

    With `fused_products`, `a * b + c` is rounded once. Physics stays closer to eager code without.

    Attributes:
        identity: equal for programs that share their compiled code.
        held: those other tensors.
        mixes_devices: a CUDA graph would keep its inputs from the CPU as they were when captured.
        failure: where the guard is that failed in the latest call.
    """

    def __init__(
        self,
        tracer: Tracer,
        arguments: Sequence[Tensor],
        outputs: Sequence[Tensor],
        *,
        fused_products: bool = False,
    ) -> None:
        self._cpu_options = _ON_A_CPU | (_FUSED_PRODUCTS if fused_products else {})
        written, places = tracer.written(), {id(x): i for i, x in enumerate(arguments)}
        distinct = {id(x): x for x in (*outputs, *written)}
        self._module = tracer.finish(list(distinct.values()))
        self._cuts = tracer.cuts()
        order = {key: i for i, key in enumerate(distinct)}
        self._outputs = [order[id(x)] for x in outputs]
        self._writes = [(places.get(id(x), x), order[id(x)]) for x in written]
        inputs = [tracer.inputs[number] for number in tracer.used]
        slots = {number: i for i, number in enumerate(tracer.used)}
        self._given = [(i, places[id(x)]) for i, x in enumerate(inputs) if id(x) in places]
        # Draws that nothing uses are made too, to keep the random stream as it is in eager code.
        self._draws = [(slots.get(number), draw) for number, draw in tracer.draws.items()]
        self._inputs: list[Any] = [None if id(x) in places else x.detach() for x in inputs]
        self._originals = {i: x for i, x in enumerate(inputs) if id(x) not in places}
        self._strided = [
            (i, x) for i, x in enumerate(self._inputs) if x is not None and not x.is_contiguous()
        ]
        self.held = [x for x in tracer.outside() if id(x) not in places]
        self._guards, self.failure = [where for _, where in tracer.guards], ""
        self.draws, self.has_guards = bool(tracer.draws), bool(tracer.guards)
        self.mixes_devices = len({x.device for x in inputs}) > 1
        self.identity = self._module.code, *((x.shape, x.dtype, x.device) for x in inputs)
        self._kernel: Kernel | None = None
        self._calls, self._lockstep = 0, lockstep()
        if self._lockstep is not None:  # to keep one copy for all runs
            self._module = self._lockstep.shared.setdefault(self.identity, self._module)

    def __call__(
        self, arguments: Sequence[Tensor], *, draw: bool = True, flags: list[Tensor] | None = None
    ) -> list[Tensor] | None:
        """The outputs; or `None`, with nothing changed, if a guard fails.

        Without `draw`, it uses the draws that the trace has made. With `flags`, it doesn't wait for
        its guards: it goes on as if they held, and appends a number that is 0 if they did.
        """
        inputs, outer = self._inputs.copy(), self._lockstep and active_tracer()
        for i, tensor in self._originals.items() if outer else ():
            inputs[i] = tensor
        for i, place in self._given:
            inputs[i] = arguments[place].contiguous()
        for i, tensor in () if outer else self._strided:
            inputs[i] = tensor.contiguous()
        for slot, fresh in self._draws if draw else ():
            drawn = fresh()
            if slot is not None:
                inputs[slot] = drawn
        self._calls += 1
        if outer:
            results = outer.inline(self._module, self._cuts, inputs)
        elif self._lockstep and (self._calls <= _CALLS_ALONE or not self._lockstep.compiles):
            with torch.no_grad():
                results = self._module.forward(*inputs)
        else:
            self._kernel = self._kernel or self._compile(inputs)
            results = self._kernel(*inputs)
        if self._guards and flags is not None:
            flags.append(results[-1])
        elif self._guards and (failed := int(results[-1])):
            self.failure = self._guards[failed - 1]
            return None
        for target, index in self._writes:
            (arguments[target] if isinstance(target, int) else target).copy_(results[index])
        return [results[i] for i in self._outputs]

    def _settings(self, inputs: Sequence[Tensor]) -> dict[str, Any]:
        return _OPTIONS | (self._cpu_options if all(x.is_cpu for x in inputs) else {})

    def _compile(self, inputs: list[Tensor]) -> Kernel:
        key = *self.identity, torch.get_num_threads(), product_precisions()
        if key not in _KERNELS:
            examples = [x.detach().clone() for x in inputs]
            settings = self._settings(inputs)
            _KERNELS[key] = compile_in_sections(
                self._module, examples, self._cuts, lambda part, x: inductor(part, x, settings)
            )
        if self._lockstep is None:
            del self._module
        if not any(can_replay(x.device) for x in inputs):
            return _KERNELS[key]
        changing = [i for i, _ in (*self._given, *self._draws, *self._strided) if i is not None]
        return _replayed(_KERNELS[key], changing)


def _replayed(kernel: Kernel, changing: list[int]) -> Kernel:
    """Only the `changing` inputs may be other tensors at a later call."""
    replayed = Replayed("a compiled graph")

    def call(*inputs: Tensor) -> Sequence[Tensor]:
        def run(given: dict[int, Tensor]) -> dict[int, Tensor]:
            return dict(enumerate(kernel(*(given.get(i, x) for i, x in enumerate(inputs)))))

        return list(replayed(run, {i: inputs[i] for i in changing}, (), held=inputs).values())

    return call


def inductor(module: fx.GraphModule, inputs: list[Any], settings: dict[str, Any]) -> Kernel:
    """Inductor keeps what it compiles on disk, in `TORCHINDUCTOR_CACHE_DIR`."""
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return compile_graph(module, inputs, settings)
    except Exception as error:
        raise Untraceable(f"Inductor fails on it ({str(error).strip().splitlines()[0]})") from error
