"""Adam's step as plain operators, so that a graph can hold it."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from tdmarl._utils import has_step_hooks


def is_plain_adam(optimizer: Optimizer) -> bool:
    """Whether `adam_step` does all that the optimiser's own step would."""
    return (
        type(optimizer) in (Adam, AdamW)
        and not has_step_hooks(optimizer)
        and all(
            (group["fused"] or group["params"][0].is_cpu)  # or its counts of steps are elsewhere
            and not (group["amsgrad"] or group["maximize"])
            for group in optimizer.param_groups
        )
    )


def start_moments(optimizer: Optimizer) -> None:
    """Make the state that the optimiser would make at its first step."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.requires_grad and not optimizer.state.get(parameter):
                optimizer.state[parameter].update(
                    step=parameter.new_zeros((), dtype=torch.float32),
                    exp_avg=torch.zeros_like(parameter),
                    exp_avg_sq=torch.zeros_like(parameter),
                )


@torch.no_grad()
def adam_step(optimizer: Optimizer, gradients: Mapping[Tensor, Tensor]) -> None:
    """`gradients` are by parameter. One that has none stays as it is."""
    for group in optimizer.param_groups:
        (beta1, beta2), rate, decay = group["betas"], group["lr"], group["weight_decay"]
        for parameter in filter(gradients.__contains__, group["params"]):
            state, gradient = optimizer.state[parameter], gradients[parameter]
            if decay and group["decoupled_weight_decay"]:
                parameter.mul_(1 - rate * decay)
            elif decay:
                gradient = gradient + decay * parameter
            step = state["step"].add_(1)
            mean = state["exp_avg"].add_((1 - beta1) * (gradient - state["exp_avg"]))
            square = state["exp_avg_sq"].mul_(beta2).add_((1 - beta2) * gradient * gradient)
            spread = square.sqrt() * (1 - beta2**step).rsqrt() + group["eps"]
            parameter.sub_(rate / (1 - beta1**step) * mean / spread)
