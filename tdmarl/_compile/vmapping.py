"""From a traced graph to one without writes, and to that of many runs, by `torch.func`."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary

from tdmarl._compile.cpu import Replacements, fuse_layers
from tdmarl._compile.tracer import EXCHANGE, Untraceable
from tdmarl._utils import TorchDispatchMode, quiet_vmap

aten = torch.ops.aten


def functional(
    module: fx.GraphModule, inputs: Sequence[Tensor], faster: Replacements | None = None
) -> fx.GraphModule:
    """`module` without writes in place. On a CPU it gets the `faster` operators of `cpu.py`."""
    with torch.autocast(inputs[0].device.type, enabled=False):
        pure = _recorded(torch.func.functionalize(module), inputs)
        if faster and inputs[0].is_cpu:
            fuse_layers(pure)
            return _recorded(pure, inputs, faster)
        return pure


def vmapped(
    module: fx.GraphModule, stacked: Sequence[Tensor], faster: Replacements | None = None
) -> fx.GraphModule:
    """`module` for inputs and outputs that have one more dimension, in front."""
    try:
        with quiet_vmap(), torch.autocast(stacked[0].device.type, enabled=False):
            # vmap can't write one run's values into a tensor that is the same for all.
            pure = functional(module, [x[0].clone() for x in stacked], faster)
            batched = torch.func.vmap(_batchable(pure))
            return _recorded(lambda *x: [y.contiguous() for y in batched(*x)], stacked)
    except Exception as error:
        for inputs in zip(*stacked, strict=True):
            module(*inputs)  # if the fault is in one run's data, this raises it
        raise Untraceable(f"vmap fails on it ({str(error).strip().splitlines()[0]})") from error


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(target.dtype).expand(target.shape)


_BATCHABLE: dict[Any, Any] = {
    aten.copy.default: _copy,
    aten.fill.Tensor: _copy,
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
}


def _batchable(module: fx.GraphModule) -> fx.GraphModule:
    """A graph that writes nothing needs no copies, once it doesn't rely on strides."""
    names = [str(node.target) for node in module.graph.nodes]
    # A GPU's kernels for attention do rely on them.
    needs_strides = any("scaled_dot_product" in name and "for_cpu" not in name for name in names)
    for node in module.graph.nodes:
        is_layout = node.kwargs.get("memory_format") == torch.contiguous_format
        if node.target is aten.clone.default and not (needs_strides and is_layout):
            node.replace_all_uses_with(node.args[0])
        node.target = _BATCHABLE.get(node.target, node.target)
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


class _Recorder(TorchDispatchMode):
    """What `make_fx` does, in a tenth of its time, for code that only reads its inputs."""

    def __init__(self, inputs: Sequence[Tensor], replacements: Replacements) -> None:
        super().__init__()
        self._replacements = replacements
        self.graph, self._device = fx.Graph(), inputs[0].device
        self._nodes = WeakIdKeyDictionary()
        for number, tensor in enumerate(inputs):
            self._nodes[tensor] = self.graph.placeholder(f"input_{number}")

    def nodes(self, values: Any) -> Any:
        return fx.node.map_aggregate(
            values, lambda x: self._nodes[x] if isinstance(x, Tensor) else x
        )

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in self._replacements and not kwargs and _is_cpu_float(args[0]):
            usual, self._replacements = self._replacements, {}
            with self:
                result = usual[func](*args)
            self._replacements = usual
            return result
        # Torch makes scalars on the CPU. Inductor and CUDA graphs need them on the GPU.
        if self._device.type != "cpu":
            if func is aten._to_copy.default and not isinstance(args[0], Tensor):
                func, args, kwargs = aten.full.default, ([], args[0]), {"dtype": kwargs["dtype"]}
            if func is aten.full.default and not args[0]:
                kwargs = kwargs | {"device": self._device}
        result = func(*args, **(kwargs or {}))
        recorded = aten.reshape.default if _BATCHABLE.get(func) is aten.reshape.default else func
        node = self.graph.call_function(recorded, *self.nodes((args, kwargs or {})))
        if isinstance(result, Tensor):
            self._nodes[result], node.meta["shape"] = node, result.shape
        for index, output in enumerate(result if isinstance(result, list | tuple) else ()):
            if isinstance(output, Tensor):
                self._nodes[output] = self.graph.call_function(operator.getitem, (node, index))
                self._nodes[output].meta["is_part"] = True
        return result


def _is_cpu_float(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in (torch.float32, torch.bfloat16)


def _recorded(
    function: Callable[..., Any], inputs: Sequence[Tensor], replacements: Replacements | None = None
) -> fx.GraphModule:
    with _Recorder(inputs, replacements or {}) as recorder:
        outputs = function(*inputs)
    recorder.graph.output(recorder.nodes(tuple(outputs)))
    for node in reversed(recorder.graph.nodes):
        if node.op == "call_function" and not node.users and node.target is not EXCHANGE:
            recorder.graph.erase_node(node)
    return fx.GraphModule({}, recorder.graph)
