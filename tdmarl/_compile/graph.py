"""A traced step, and how its graph is wired to the step's arguments."""

import contextlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from tdmarl._compile.code import Code, code_for
from tdmarl._compile.cuda import Captures
from tdmarl._compile.parts import Attributes
from tdmarl._compile.rewrites import Rewrites
from tdmarl._compile.tracer import NotNow, Tracer, Untraceable
from tdmarl._utils import leaves, storage_of, tree_map_only

Entries = Mapping[Any, Tensor]
# From the state, the data and this step's own inputs, to the next state and this step's results.
Function = Callable[[Entries, Any, Any], tuple[Entries, Entries]]


class Graph:
    """Traces `function` on copies of its arguments. That has no effect on any tensor or object.

    The graph's arguments are numbered: those of the state, of the data, of the attributes, and
    then the `held` tensors, such as weights, which the function has found by itself.

    Attributes:
        code: the graph itself. Equal graphs share it.
        carried: the arguments that a step changes. The graph's first outputs are their new values.
        fixed: the arguments that it only reads.
        by_step: which of a step's own inputs, and then of its `draws`, it reads.
        names: the keys of the next state, each with its output, or `None` if it stays as it is.
        replaced: pairs of an attribute's number and the output that takes its place.
        written: pairs of an argument and the output that is copied into it.
        results: the keys of the remaining outputs.
        guards: where the function has read a tensor's value. A last output says if one has failed.
        largest: the most elements that any of its tensors has.
        reshapes: an entry of the state that a step adds, drops or reshapes, if there is one.
    """

    def __init__(
        self, function: Function, state: Entries, data: Any, given: Entries, attributes: Attributes
    ) -> None:
        state, data, given = (tree_map_only(Tensor, _copy, x) for x in (state, data, given))
        arguments = [*state.values(), *leaves(data)[1]]
        start, own, tracer = len(arguments), leaves(given)[1], Tracer()
        arguments += attributes.tensors
        with contextlib.ExitStack() as stack:
            stack.callback(tracer.undo)
            replaced = stack.enter_context(attributes.as_tensors())
            with tracer, Rewrites(tracer):
                after, results = function(dict(state), data.copy(), given)
        known = set(map(id, (*arguments, *own)))
        self.held = [x for x in tracer.constants_and_outside() if id(x) not in known]
        arguments += self.held
        numbers = {id(x): i for i, x in reversed(list(enumerate(arguments)))}
        written = {numbers[id(x)] for x in tracer.written() if id(x) in numbers}
        places = {name: i for i, name in enumerate(state)}
        self.in_place = sorted(i for i in written if i < len(state))
        if any(_shares_memory(after.get(n), after) for n, i in places.items() if i in written):
            raise NotNow("it writes to a tensor of its state that has another name too")

        changes = {i: arguments[i] for i in sorted(written) if i >= len(state)}
        changes |= {start + i: x for i, x in replaced.items()}
        changes |= {
            places[name]: x
            for name, x in after.items()
            if name in places and (x is not state[name] or places[name] in written)
        }
        self.carried = sorted(changes)
        added = {name: x for name, x in after.items() if name not in places}
        outputs = [*(changes[i] for i in self.carried), *added.values()]
        if any(start + i in written for i in replaced):
            raise Untraceable("it both writes to a tensor of its state and replaces it")
        if any(_is_named_twice(arguments[start + i], attributes.tensors) for i in replaced):
            raise NotNow("it replaces a tensor of its state that has another name too")
        output_of = {i: number for number, i in enumerate(self.carried)}
        further = {name: len(self.carried) + number for number, name in enumerate(added)}
        self.names = {n: output_of.get(places[n]) if n in places else further[n] for n in after}
        self.replaced = [(i, output_of[start + i]) for i in replaced]
        self.written = [(i, output_of[i]) for i in sorted(written) if i >= len(state)]
        reshaped = {i for i, x in changes.items() if _kind(x) != _kind(arguments[i])}
        odd = [*(after.keys() ^ state.keys()), *(n for n, i in places.items() if i in reshaped)]
        self.reshapes = str(odd[0]) if odd else "an attribute" if reshaped else None

        self.results = list(results)
        self.guards = [where for _, where in tracer.guards]
        self.draws = [draw for _, draw in tracer.draws]
        own += [drawn for drawn, _ in tracer.draws]
        is_read = tracer.finish(outputs, list(results.values()))
        self.fixed = [
            i for i in sorted(set(numbers.values()) - set(changes)) if is_read(arguments[i])
        ]
        self.by_step = [i for i, x in enumerate(own) if is_read(x)]
        inputs = [arguments[i] for i in (*self.carried, *self.fixed)]
        inputs += [own[i] for i in self.by_step]
        self.code: Code = code_for(
            tracer.module(inputs), inputs, len(self.carried), len(self.by_step), len(outputs)
        )
        self.captures, self.largest = Captures(), tracer.largest

    @property
    def identity(self) -> Hashable:
        return self.code


def _kind(tensor: Tensor) -> tuple[torch.Size, torch.dtype]:
    return tensor.shape, tensor.dtype


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _shares_memory(tensor: Tensor | None, state: Entries) -> bool:
    if tensor is None:
        return False
    return sum(storage_of(x) == storage_of(tensor) for x in state.values()) > 1


def _is_named_twice(tensor: Tensor, tensors: list[Tensor]) -> bool:
    return sum(x is tensor for x in tensors) > 1
