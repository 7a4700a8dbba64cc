"""Every private name of torch that tdmarl uses. Check these when a new version comes out."""

import contextlib
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.utils import _python_dispatch, _pytree

TorchDispatchMode: Any = _python_dispatch.TorchDispatchMode
without_dispatch_modes = _python_dispatch._disable_current_modes
dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack

tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten
tree_flatten_with_path = _pytree.tree_flatten_with_path
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map
tree_map_only = _pytree.tree_map_only

# While tracing: the graph only holds where this condition does. Otherwise the code runs eagerly.
assume = torch._assert_async
foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul = torch._foreach_mul


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy in place, without gradients. A GPU copies all tensors of one dtype in one launch."""
    by_dtype: dict[torch.dtype, list[int]] = {}
    for i, target in enumerate(targets):
        by_dtype.setdefault(target.dtype, []).append(i)
    with torch.no_grad():
        for chosen in by_dtype.values():
            foreach_copy_([targets[i] for i in chosen], [sources[i] for i in chosen])


def unchecked_tensordict(
    entries: dict[str, Any], shape: torch.Size, device: torch.device | None, names: Any
) -> TensorDict:
    """For entries that are known to fit. The checks would take ten times as long as the rest."""
    return TensorDict._new_unsafe(entries, shape, device, names, nested=False)


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def version_of(tensor: Tensor) -> int:
    """Each write in place advances it."""
    return tensor._version


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    """The dict that holds them."""
    return module._buffers


def children_of(module: torch.nn.Module) -> dict[str, Any]:
    """The dict that holds them."""
    return module._modules


def is_batch_norm(module: object) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)


def schema_of(operator: Any) -> Any:
    return operator._schema


@contextlib.contextmanager
def quiet_vmap() -> Iterator[None]:
    """It loops over an operator that it has no rule for, and would ask users to report that."""
    functorch: Any = torch._C._functorch
    functorch._set_vmap_fallback_warning_enabled(False)
    try:
        yield
    finally:
        functorch._set_vmap_fallback_warning_enabled(True)


def has_native_bf16() -> bool:
    if platform.machine() in ("x86_64", "AMD64"):  # there, oneDNN also says yes where it emulates
        return torch.cpu._is_avx512_bf16_supported()
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def compiler_names() -> list[str]:
    """The C++ compilers that Inductor looks for."""
    from torch._inductor import config

    return list(filter(None, config.cpp.cxx))


def compile_graph(module: torch.fx.GraphModule, inputs: list[Any], settings: dict[str, Any]) -> Any:
    from torch._inductor import standalone_compile

    options = {"config_patches": settings}
    return standalone_compile(module, inputs, dynamic_shapes="from_example_inputs", options=options)


def generated_module(kernel: Any) -> ModuleType | None:
    """The Python module that Inductor has written for a result of `compile_graph`, if it is found.

    Its `call` takes the same inputs, as a list, and gives the same outputs.
    """
    from torch._inductor.output_code import CompiledFxGraph

    seen, waiting = set[int](), [kernel]
    for each in waiting:  # through the wrappers that Inductor's callers have put round it
        if isinstance(each, CompiledFxGraph):
            return sys.modules.get(getattr(each.current_callable, "__module__", ""))
        if id(each) not in seen and callable(each) and not isinstance(each, type):
            seen.add(id(each))
            waiting += getattr(each, "__dict__", {}).values()
            for cell in getattr(each, "__closure__", None) or ():
                with contextlib.suppress(ValueError):  # it is empty
                    waiting.append(cell.cell_contents)
    return None


def compile_kernel(types: Sequence[str], source: str) -> Callable[..., None]:
    """The C++ function `kernel`, built and cached as Inductor's are. Pointers take tensors."""
    from torch._inductor import codecache, config

    with config.patch({"cpp.vec_isa_ok": True}):
        return codecache.CppPythonBindingsCodeCache.load_pybinding(types, source)


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a step runs any Python but the optimiser's own."""
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or "step" in vars(optimizer))


def has_scheduler(optimizer: torch.optim.Optimizer) -> bool:
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")
