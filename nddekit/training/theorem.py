"""Theorem 1 of Stephany et al., *Learning the Delay in Delay Differential Equations*."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nddekit.arrays import as_tensor
from nddekit.models.dde import DDE
from nddekit.models.equation import Equation, EquationModel
from nddekit.models.lowering import JUMP
from nddekit.solver import solve
from nddekit.solver.solution import Solution

from . import parameters


@dataclass(frozen=True)
class Adjoint:
    """What `adjoint` returns."""

    J: Tensor  # the loss
    x: Solution
    lam: Callable[[Any], Tensor]  # λ at any times in the span, shaped like x(s)
    delays: Tensor
    theta: dict[str, Tensor]  # the whole derivative in each parameter, as backward() gives it
    tau: Tensor  # the derivative in each of the delays
    x0: Tensor  # the gradient in the constant history, shaped like the state


def adjoint(
    model: EquationModel | DDE,
    history: Any,
    t: Any,
    running: Callable[[Tensor, Tensor], Tensor] | None = None,
    terminal: Callable[[Tensor], Tensor] | None = None,
    *,
    theta: Mapping[str, Tensor] | None = None,
    rtol: float | None = None,
) -> Adjoint:
    """The adjoint λ and the gradients of J = ∫ ℓ(t, x(t)) dt + g(x(T)), from their equations::

        λ'(t) = ∇ℓ - f_x(t)ᵀ λ(t) - 1[t < T - τ] f_y(t + τ)ᵀ λ(t + τ),    λ(T) = -∇g      (3)

        ∇_θ J  = -∫ f_θᵀ λ dt                           from 0 to T                       (4)
        ∂J/∂τ  = ∫ <f_y(t + τ)ᵀ λ(t + τ), x'(t)> dt     from 0 to T - τ
        ∇_x0 J = -λ(0) - ∫ f_yᵀ λ dt                    from 0 to τ

    Each delay has its own term in f_y. This is the continuous adjoint, for study and for
    checking. To train, use ``backward()``, which gives the same gradients far faster.

    Parameters
    ----------
    model, history
        As for `solve`, with constant delays, a field that does not jump, and a constant history.
    t : (n,)
        The initial time, any times at which the running cost has a corner, and T.
    running, terminal
        ℓ(t, x) and g(x) in PyTorch. Each takes one state and returns a scalar.
    theta
        Further tensors to differentiate in, by name, such as those in a field's closure.

    Examples
    --------
    >>> result = adjoint(DDE(lambda t, x, y: -y, 1.0), 1.0, [0, 1.5], terminal=lambda x: x)
    >>> [round(value.item(), 6) for value in (result.lam(0.0), result.tau, result.x0)]
    [-0.5, -0.5, -0.375]
    """
    if running is None and terminal is None:
        raise ValueError("Give a cost: running=lambda t, x: ..., terminal=lambda x: ..., or both.")
    if callable(history):
        raise TypeError("Theorem 1 is for a constant history. For any other, use backward().")
    named = parameters.tensors(model) | dict(theta or {})
    named = {name: tensor for name, tensor in named.items() if tensor.requires_grad}
    if isinstance(model, EquationModel):
        require_smooth(model.equation)
        model.numbers()  # it raises for a batch
    with torch.no_grad():
        x = solve(model, history, t, rtol=rtol)
    start, T, x_T = x.t[0], x.t[-1], x.x[-1]
    thetas, delays = list(named.values()), model.delays.detach().reshape(-1).to(T)
    lags = torch.cat([torch.zeros(1), delays])

    f_at_each = _over_rows(model.field, delays, x_T)

    def cost(function: Callable[..., Tensor] | None, *arguments: Tensor) -> Tensor:
        with torch.enable_grad():
            value = x_T.new_zeros(()) if function is None else function(*arguments)
        if not torch.is_tensor(value) or value.numel() != 1:
            raise ValueError(f"A cost must return one number as a tensor, not {value!r:.60}.")
        return value

    # In the reversed time s = -t, equation 3 is a DDE whose history of zero is the indicator.
    # The integrals ride along in its state, z = (λ, J, ∂J/∂τ, ∇_x0 J + λ, ∇_θ J), so that the
    # tolerance holds for them too.
    shapes = [x_T.shape, torch.Size(), delays.shape, x_T.shape, *(p.shape for p in thetas)]

    def pack(*parts: Tensor) -> Tensor:
        return torch.cat([part.detach().reshape(-1).to(x_T) for part in parts])

    def unpack(z: Tensor) -> list[Tensor]:
        parts = z.split([shape.numel() for shape in shapes], -1)
        return [p.reshape(z.shape[:-1] + shape) for p, shape in zip(parts, shapes, strict=True)]

    def backwards(s: Tensor, z: Tensor, *z_ahead: Tensor) -> Tensor:
        t, lam = -s, unpack(z)[0]
        times = (t + lags).clamp(max=T)  # t, then t + τ for each delay
        states = x((times[:, None] - lags).clamp(start, T))  # x and the ys, at each of those
        now, ahead = states[0].requires_grad_(), states[1:].requires_grad_()
        with torch.enable_grad():
            f, ell = model.field(t, *now.unbind()), cost(running, t, now[0])
        # Each of these is a derivative of ℓ - <λ, f>.
        by_now, *by_theta = _pull([(ell, torch.ones_like(ell)), (f, -lam)], [now, *thetas])
        echoes = by_now[1:]  # f_yᵀ λ at t + τ, for each delay
        if z_ahead:
            with torch.enable_grad():
                f_ahead = f_at_each(times[1:], *ahead.unbind(1))
            (pulled,) = _pull([(f_ahead, unpack(torch.stack(z_ahead))[0])], [ahead])
            echoes = pulled.diagonal(1).movedim(-1, 0)
        lam_dot = by_now[0] - echoes.sum(0)
        by_tau = (echoes * f).reshape(len(delays), lam.numel()).sum(1)
        by_x0 = (by_now[1:] + echoes).sum(0)  # from 0 to τ is from 0 to T, less from τ to T
        return pack(-lam_dot, ell, by_tau, by_x0, *by_theta)

    end = x_T.clone().requires_grad_()
    g = cost(terminal, end)
    g_x, *g_theta = _pull([(g, torch.ones_like(g))], [end, *thetas])
    z_T = pack(-g_x, g, 0 * delays, 0 * x_T, *g_theta)
    corners = torch.cat([x.t, x.breakpoints])
    stops = (-corners).unique()
    with torch.no_grad():
        z = solve(
            DDE(backwards, delays), 0 * z_T, [-T, -start], x0=z_T, rtol=rtol, breakpoints=stops
        )
    lam_0, J, by_tau, by_x0, *by_theta = unpack(z.x[-1])

    with torch.enable_grad():  # a parameter that sets a delay gets that delay's share too
        by_delays = _pull([(model.delays, by_tau.reshape(model.delays.shape))], thetas)
    total = {name: a.to(b) + b for name, a, b in zip(named, by_theta, by_delays, strict=True)}

    @torch.no_grad()
    def lam(s: Any) -> Tensor:
        return unpack(z(-as_tensor(s, "s")))[0]

    return Adjoint(J, x, lam, delays, total, by_tau, by_x0 - lam_0)


def _over_rows(field: Callable[..., Tensor], delays: Tensor, x: Tensor) -> Callable[..., Tensor]:
    """The field on stacks of times and states: as one batch if there are many, and it allows."""

    def one_by_one(*stacks: Tensor) -> Tensor:
        return torch.stack([field(*row) for row in zip(*stacks, strict=True)])

    if len(delays) > 1:
        with contextlib.suppress(Exception):  # it branches on t, say
            torch.vmap(field)(delays, *x.expand(len(delays) + 1, len(delays), *x.shape))
            return torch.vmap(field)
    return one_by_one


def _pull(pairs: Sequence[tuple[Tensor, Tensor]], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Σ Jacobianᵀ · vector over (output, vector) pairs, for each of the inputs."""
    pairs = [(output, vector.to(output)) for output, vector in pairs if output.requires_grad]
    if not pairs or not inputs:
        return [torch.zeros_like(tensor) for tensor in inputs]
    outputs, vectors = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, inputs, vectors, retain_graph=True, materialize_grads=True)


def require_smooth(equation: Equation) -> None:
    """Raise unless the theorem covers the equation."""
    if equation.inputs or any(lookup.source == JUMP for lookup in equation.lowered.lookups):
        raise ValueError(
            f"Theorem 1 is for a field with no jumps or measured inputs, and {equation.name} has "
            "one. backward() differentiates it."
        )
    equation.lags  # noqa: B018 - it raises if a delay varies
