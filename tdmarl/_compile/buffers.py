"""Making a compiled step's temporary buffers once for all its repeats.

Inductor's Python code for a CPU allocates every buffer at every call. In a small step that takes
longer than the kernels, and large buffers come back from the system as pages to be faulted in. So
this moves those statements out of the function, and into one that runs before the loop.
"""

import ast
import inspect
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tdmarl._compile.products import PLANS, call_site

Call = Callable[[list[Tensor]], Sequence[Tensor]]

_ALLOCATE, _VIEW = "empty_strided_cpu", "reinterpret_tensor"
_LARGE_BLOCK = 31 * 2**20
_MOST_ELEMENTS = 2**26  # with more, to keep all buffers at once would cost too much memory


def with_kept_buffers(module: ModuleType) -> Callable[[], Call] | None:
    """A function that allocates, and gives the module's `call`; or `None` if it can't be made.

    The outputs of that `call` are new at each call, as before.
    """
    tree = ast.parse(inspect.getsource(module))
    functions = (x for x in ast.walk(tree) if isinstance(x, ast.FunctionDef))
    found = [x for x in functions if x.name == "call"]
    if len(found) != 1 or not all(map(_is_simple, found[0].body)):
        return None
    body = found[0].body
    fresh = _names(body[-1])  # the outputs, and all that they may share memory with
    for statement in reversed(body):
        if isinstance(statement, ast.Assign) and not fresh.isdisjoint(_names(statement.targets[0])):
            fresh |= _names(statement.value)
    hoister = _Hoister(fresh)
    rest = [kept for statement in body if (kept := hoister.visit(statement)) is not None]
    if hoister.elements > _MOST_ELEMENTS:
        return None
    lines = [*map(ast.unparse, hoister.before), "def call(args):"]
    lines += [*(f"    {ast.unparse(statement)}" for statement in rest), "return call"]
    # Once glibc has freed a block this large, it keeps smaller ones and doesn't unmap them.
    torch.empty(_LARGE_BLOCK, dtype=torch.uint8, device="cpu")
    scope: dict[str, Any] = vars(module) | {"call_site": call_site}
    exec("\n    ".join(["def allocate():", *lines]), scope)
    return scope["allocate"]


def _is_simple(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Assign | ast.Expr | ast.Delete | ast.Return)


def _names(node: ast.AST) -> set[str]:
    return {x.id for x in ast.walk(node) if isinstance(x, ast.Name)}


class _Hoister(ast.NodeTransformer):
    """Takes the buffers that aren't `fresh`, and their views, out of the statements it visits."""

    def __init__(self, fresh: set[str]) -> None:
        self.before: list[ast.stmt] = []
        self.elements = 0
        self._fresh, self._kept = fresh, set[str]()

    def _is_kept(self, value: ast.expr) -> bool:
        if isinstance(value, ast.Call) and ast.unparse(value.func) == _VIEW:
            return self._is_kept(value.args[0])
        return isinstance(value, ast.Name) and value.id in self._kept

    def visit_Assign(self, node: ast.Assign) -> ast.AST | None:
        target, value = node.targets[0], node.value
        if not isinstance(target, ast.Name):
            return self.generic_visit(node)
        callee = ast.unparse(value.func) if isinstance(value, ast.Call) else None
        if isinstance(value, ast.Call) and callee in PLANS and target.id not in self._fresh:
            value.func = self._made_once(f"call_site({callee!r})")
            return self.generic_visit(node)
        if isinstance(value, ast.Call) and callee == _ALLOCATE and target.id not in self._fresh:
            self.elements += math.prod(ast.literal_eval(value.args[0]))
        elif not self._is_kept(value):
            return self.generic_visit(node)
        self._kept.add(target.id)
        self.before.append(node)
        return None

    def visit_Delete(self, node: ast.Delete) -> ast.AST | None:
        return None if _names(node) <= self._kept else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if not self._is_kept(node):
            return self.generic_visit(node)
        return self._made_once(ast.unparse(node))

    def _made_once(self, expression: str) -> ast.Name:
        name = f"kept{len(self.before)}"
        self.before += ast.parse(f"{name} = {expression}").body
        return ast.Name(name, ast.Load())
