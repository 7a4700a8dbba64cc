"""Finding the `if` statements whose body can run either way, with its writes made conditional."""

import ast
import functools
import linecache
from types import CodeType, FrameType

from torch import Tensor

_PURE_METHODS = {"get_distance", "is_overlapping", "get_distance_from_point"}
_PURE_METHODS |= {"abs", "clamp", "clone", "float", "norm", "squeeze", "sum", "to", "unsqueeze"}
_LOGIC = (ast.BoolOp, ast.IfExp, ast.Not, ast.NamedExpr, ast.comprehension)


def removable_body(frame: FrameType, call: str | None = None) -> range | None:
    """The lines of the body, if `frame` is testing the condition of such a statement.

    The condition must be one tensor, or one call of the method `call`. The body may only write to
    parts of tensors, and name values that nothing else uses.
    """
    branch = _branch(frame.f_code, frame.f_lineno, call)
    if branch is None:
        return None
    for node in ast.walk(branch):
        if (
            isinstance(node, ast.Subscript)
            and isinstance(node.ctx, ast.Store)
            and not isinstance(_look_up(node.value, frame), Tensor)
        ):
            return None
    return range(branch.body[0].lineno, (branch.body[-1].end_lineno or 0) + 1)


def _look_up(name: ast.expr, frame: FrameType) -> object:
    if isinstance(name, ast.Attribute):
        return getattr(_look_up(name.value, frame), name.attr, None)
    return frame.f_locals.get(name.id) if isinstance(name, ast.Name) else None


@functools.lru_cache(maxsize=1024)
def _branch(code: CodeType, line: int, call: str | None) -> ast.If | None:
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:  # the file has changed
        return None
    for function in ast.walk(tree):
        if isinstance(function, ast.FunctionDef) and function.name == code.co_name:
            for node in ast.walk(function):
                if isinstance(node, ast.If) and node.lineno <= line < node.body[0].lineno:
                    fits = _is_one_test(node.test, call) and _only_writes(node, function)
                    return node if fits else None
    return None


def _is_one_test(test: ast.expr, call: str | None) -> bool:
    if call is not None and not (isinstance(test, ast.Call) and _method(test) == call):
        return False
    for node in ast.walk(test):
        if isinstance(node, _LOGIC) or (isinstance(node, ast.Compare) and len(node.ops) > 1):
            return False
    return _calls_only(test, {*_PURE_METHODS, call or "any", "all"})


def _only_writes(branch: ast.If, function: ast.FunctionDef) -> bool:
    if not all(isinstance(statement, ast.Pass) for statement in branch.orelse):
        return False
    inside = {node for statement in branch.body for node in ast.walk(statement)}
    elsewhere = {n.id for n in ast.walk(function) if isinstance(n, ast.Name) and n not in inside}
    for node in ast.walk(function):
        if isinstance(node, ast.Global | ast.Nonlocal):
            elsewhere.update(node.names)
    for node in inside:
        if isinstance(node, ast.stmt) and not isinstance(node, ast.Assign | ast.AugAssign | ast.If):
            return False
        lasts = isinstance(node, ast.Attribute) or getattr(node, "id", None) in elsewhere
        if lasts and isinstance(getattr(node, "ctx", None), ast.Store):
            return False
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            return False  # the name may stand for a list
    return all(_calls_only(statement, _PURE_METHODS) for statement in branch.body)


def _method(call: ast.Call) -> str | None:
    return call.func.attr if isinstance(call.func, ast.Attribute) else None


def _calls_only(code: ast.AST, methods: set[str]) -> bool:
    """Whether it calls nothing but torch and these methods."""
    calls = (node for node in ast.walk(code) if isinstance(node, ast.Call))
    return all(_method(c) in methods or ast.unparse(c.func).startswith("torch.") for c in calls)
