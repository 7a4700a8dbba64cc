"""A module as a file of `torch.export` or of ONNX, and running that file."""

import importlib.util
import logging
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from tdmarl import keys
from tdmarl._utils import tree_flatten_with_path
from tdmarl.errors import UsageError

FORMATS = "pt2", "onnx"

Tree = Mapping[str, Any]  # tensors, or more such dicts
Runner = Callable[[Tree], dict[str, Tensor]]


def check_installed(format: str) -> None:
    needed = ("onnx", "onnxscript", "onnxruntime") if format == "onnx" else ()
    if not all(map(importlib.util.find_spec, needed)):
        raise UsageError("the format onnx needs more packages; pip install 'tdmarl[onnx]'")


def flattened(tree: Tree) -> dict[str, Tensor]:
    """The names of nested entries are joined by dots."""
    leaves: Any = tree_flatten_with_path(tree)[0]
    return {".".join(part.key for part in path): x for path, x in leaves}


def traced(module: nn.Module, example: Tree, shapes: Tree) -> ExportedProgram:
    try:
        program = torch.export.export(module, (example,), dynamic_shapes=(shapes,))
    except (RuntimeError, TypeError) as error:
        raise UsageError(
            f"torch.export can't trace the policy ({_brief(error)}); write your transforms, "
            "encoder and channel without branches on a tensor's value or on the number of envs or "
            "agents"
        ) from error
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the user's paths
    return program


def is_random(program: ExportedProgram, example: Tree) -> bool:
    with torch.random.fork_rng(devices=[]):
        before = torch.get_rng_state()
        program.module()(example)
        return not torch.equal(before, torch.get_rng_state())


def write(program: ExportedProgram, example: Tree, file: Path) -> Runner:
    """Write the format that the file's name ends in. The result runs what it reads from there."""
    if file.suffix == ".pt2":
        torch.export.save(program, file)
        module = torch.export.load(file).module()
        return lambda inputs: flattened(module(inputs))
    import onnxruntime

    outputs = list(flattened(program.module()(example)))
    # ONNX has one set of names for inputs and outputs.
    names = [
        x.removesuffix(keys.MEMORY) + keys.NEXT_MEMORY if x in flattened(example) else x
        for x in outputs
    ]
    _write_onnx(program, list(flattened(example)), names, file)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    try:
        session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    except Exception as error:  # its errors have no common base
        raise _not_in_onnx(error) from error

    def run(inputs: Tree) -> dict[str, Tensor]:
        arrays = session.run(names, {name: x.numpy() for name, x in flattened(inputs).items()})
        return dict(zip(outputs, map(torch.as_tensor, arrays), strict=True))

    return run


def _write_onnx(
    program: ExportedProgram, inputs: list[str], outputs: list[str], file: Path
) -> None:
    from onnxscript import ir, opset18

    def where(condition: Any, chosen: Any, otherwise: Any) -> Any:
        """ONNX Runtime has no `Where` for flags."""
        if chosen.dtype != ir.DataType.BOOL:
            return opset18.Where(condition, chosen, otherwise)
        unless = opset18.And(opset18.Not(condition), otherwise)
        return opset18.Or(opset18.And(condition, chosen), unless)

    logger = logging.getLogger("torch.onnx")  # it remarks on packages that no policy needs
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            model = torch.onnx.export(
                program,
                input_names=inputs,
                output_names=outputs,
                custom_translation_table={torch.ops.aten.where.self: where},
                optimize=False,  # ONNX Runtime does that when it loads the file
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise _not_in_onnx(error.__cause__ or error) from error
    finally:
        logger.setLevel(level)
    assert model is not None
    for node in model.model.graph.all_nodes():
        node.metadata_props.clear()  # they hold the user's paths
    model.save(file, external_data=False)


def _not_in_onnx(error: BaseException) -> UsageError:
    return UsageError(
        f"the policy has an operation that ONNX lacks ({_brief(error)}); write it another way, or "
        "use the format pt2"
    )


def _brief(error: BaseException) -> str:
    return " ".join(str(error).split())[:200]


def dtype_name(value: Tensor) -> str:
    return str(value.dtype).removeprefix("torch.")
