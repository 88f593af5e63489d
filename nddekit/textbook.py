"""The paper's method, whole: a delay equation solved forwards, and its adjoint solved backwards.

The model has the parameters θ, one delay τ and the constant history x0::

    x'(t) = f(x(t), y(t), θ),    y(t) = x(t - τ),    x(t) = x0 for t ≤ 0.

To learn them we need the gradient of a loss J = ∫ ℓ(t, x(t)) dt + g(x(T)). Lesson 3 derives it. It
is Theorem 1 of Stephany et al., *Learning the Delay in Delay Differential Equations*, and we keep
their equation numbers. Subscripts are partial derivatives. If the adjoint λ solves::

    λ'(t) = ℓ_x - f_x(t)ᵀ λ(t) - f_y(t + τ)ᵀ λ(t + τ),    λ(T) = -g_x,    λ = 0 after T,    (3)

then::

    ∂J/∂θ  = -∫ f_θᵀ λ dt                          from 0 to T,                             (4)
    ∂J/∂τ  =  ∫ f_y(t + τ)ᵀ λ(t + τ) · x'(t) dt    from 0 to T - τ,
    ∂J/∂x0 = -λ(0) - ∫ f_yᵀ λ dt                   from 0 to τ.

The last term of equation 3 is the advanced term. We call it the echo: a push to x at the time t is
felt again a delay later, when it comes back as y.

Read this file from the top. Lesson 3b builds it piece by piece. For real work use `nk.solve`, which
is the same method with error control, compiled loops and many more kinds of equation.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

Field = Callable[[Tensor, Tensor, Tensor], Tensor]  # f(x, y, theta)

MAX_STEPS = 1_000_000  # A gradient over this many steps already takes about ten minutes.


# 1. Forwards: the state x.


def read(rows: Tensor, place: float) -> Tensor:
    """Read between the rows of an array, along the straight line from one row to the next.

    Before the first row we read the first, which for x is the history. After the last row we read
    the last.
    """
    last = len(rows) - 1
    place = min(max(place, 0), last)
    below = min(int(place), last - 1)
    return torch.lerp(rows[below], rows[below + 1], place - below)


def solve_state(f: Field, theta: Tensor, tau: float, x0: Tensor, steps: int, dt: float) -> Tensor:
    """Solve for x by the midpoint method. Row n of the result is x at the time n·dt."""
    lag = tau / dt  # The delay, counted in steps. It need not be a whole number.
    x = x0.expand(steps + 1, -1).clone()
    for n in range(steps):
        # Euler's step makes a first guess, so that there is a line to read inside this step.
        x[n + 1] = x[n] + dt * f(x[n], read(x, n - lag), theta)
        # The slope halfway along that line makes a better step.
        middle = n + 0.5
        x[n + 1] = x[n] + dt * f(read(x, middle), read(x, middle - lag), theta)
    return x


# 2. Theorem 1, at one time t. A name such as f_x_lam stands for the product f_x(t)ᵀ λ(t).


def equation_3(l_x: Tensor | float, f_x_lam: Tensor, echo: Tensor) -> Tensor:
    """The slope λ'(t) of the adjoint. The echo is the advanced term, f_y(t + τ)ᵀ λ(t + τ)."""
    return l_x - f_x_lam - echo


def equation_4(
    f_theta_lam: Tensor, f_y_lam: Tensor, echo: Tensor, x_dot: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """What we integrate for ∂J/∂θ, for ∂J/∂τ (a term for each state) and for ∂J/∂x0."""
    return -f_theta_lam, echo * x_dot, -f_y_lam


# 3. Backwards: the adjoint λ.


class Sweep(NamedTuple):
    """What the backward solve leaves for the integrals."""

    lam: Tensor  # Row n is λ just before the time n·dt.
    f_theta_lam: Tensor  # In these three, row n belongs to the middle of step n.
    f_y_lam: Tensor
    echo: Tensor


def solve_adjoint(f: Field, theta: Tensor, tau: float, x: Tensor, J_x: Tensor, dt: float) -> Sweep:
    """Solve equation 3 from T back to 0, by the midpoint method again.

    A loss in PyTorch sees only the rows of x, and row n of `J_x` is its derivative in x[n]. So ℓ_x
    is zero inside a step, and all the cost comes at once at each row, where λ jumps by -J_x[n]. The
    jump at the last row, from the zero after T, is the end condition λ(T) = -g_x.
    """
    steps = len(x) - 1
    lag = tau / dt
    lam = torch.zeros_like(x)
    f_theta_lam = theta.new_zeros(steps, *theta.shape)
    f_y_lam = torch.zeros_like(x)  # The last row lies after T and stays zero. That is the switch.
    echo = torch.zeros_like(x[1:])

    lam[steps] = -J_x[steps]
    for n in reversed(range(steps)):
        # PyTorch multiplies a vector by the transposes of f_x, f_y and f_θ without forming them.
        middle = n + 0.5
        transposes_times = torch.func.vjp(f, read(x, middle), read(x, middle - lag), theta)[1]

        # We need λ in the middle of the step. The first round guesses that λ stays level, which
        # makes it Euler's step, and the second round reads halfway along that step.
        lam[n] = lam[n + 1]
        for _ in range(2):
            f_x_lam, f_y_lam[n], f_theta_lam[n] = transposes_times(read(lam, middle))
            echo[n] = read(f_y_lam, n + lag)  # The state looked back by τ. The adjoint looks ahead.
            lam[n] = lam[n + 1] - dt * equation_3(0.0, f_x_lam, echo[n])

        lam[n] -= J_x[n]
    return Sweep(lam, f_theta_lam, f_y_lam[:-1], echo)


# 4. The three integrals.


def gradients(sweep: Sweep, tau: float, x: Tensor, dt: float) -> tuple[Tensor, Tensor, Tensor]:
    """∂J/∂θ, ∂J/∂τ and ∂J/∂x0. An integral is dt times the sum over the middles of the steps."""
    x_dot = x.diff(dim=0) / dt
    for_theta, for_tau, for_x0 = equation_4(sweep.f_theta_lam, sweep.f_y_lam, sweep.echo, x_dot)

    # How much of each step lies before τ: all of it, none of it, or for one step a part.
    before_tau = (tau / dt - torch.arange(len(x_dot)).to(x)).clamp(0, 1)

    dJ_dtheta = dt * for_theta.sum(dim=0)
    dJ_dtau = dt * for_tau.sum()  # The echo is zero after T - τ, so the integral ends there.
    dJ_dx0 = -sweep.lam[0] + dt * (before_tau @ for_x0)
    return dJ_dtheta, dJ_dtau, dJ_dx0


# 5. Joining the two directions.


class AdjointMethod(torch.autograd.Function):
    """The whole solve as one operation of PyTorch, whose derivative is Theorem 1.

    PyTorch records nothing inside `forward`. When a loss's ``backward()`` reaches x, it calls our
    `backward` with J_x, and passes what we return on to θ, τ and x0.
    """

    @staticmethod
    def forward(
        ctx: Any, theta: Tensor, tau: Tensor, x0: Tensor, f: Field, steps: int, dt: float
    ) -> Tensor:
        x = solve_state(f, theta, tau.item(), x0, steps, dt)
        ctx.save_for_backward(theta, x)
        ctx.constants = (f, tau.item(), dt)
        return x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, J_x: Tensor) -> tuple[Tensor | None, ...]:
        theta, x = ctx.saved_tensors
        f, tau, dt = ctx.constants
        sweep = solve_adjoint(f, theta, tau, x, J_x, dt)
        return *gradients(sweep, tau, x, dt), None, None, None  # f, steps and dt have no gradient.


def solve(
    f: Field, theta: Tensor, tau: Tensor | float, x0: Tensor | float, T: float, dt: float = 0.01
) -> Tensor:
    """Solve x' = f(x, y, θ) from 0 to T, so that ``backward()`` reaches θ, τ and x0.

    Parameters
    ----------
    f
        ``f(x, y, theta)`` in PyTorch. The state x, the delayed state y and the result are (d,).
    theta, tau, x0
        The parameters (any shape), the delay (one number, 0 or more) and the history (d,).
    T, dt
        The final time, and a step that divides it. Halving the step quarters the error in x and in
        the gradients. Nothing here measures that error, so halve the step and compare.

    Returns
    -------
    x : (steps + 1, d)
        The solution at the times 0, dt, ..., T.

    Examples
    --------
    For x' = -x(t - τ) from the history 1, lesson 3 finds by hand that ∂x(1.5)/∂τ = -0.5 at τ = 1.

    >>> tau = torch.tensor(1.0, requires_grad=True)
    >>> x = solve(lambda x, y, theta: theta * y, torch.tensor(-1.0), tau, x0=1.0, T=1.5)
    >>> x[-1].sum().backward()
    >>> print(f"{x[-1].item():.3f} {tau.grad:.3f}")
    -0.375 -0.500
    """
    given = {value.dtype for value in (theta, x0) if torch.is_tensor(value)}
    dtype = torch.float32 if given == {torch.float32} else torch.float64
    theta = _as_tensor("theta", theta, dtype)
    tau = _as_tensor("tau", tau, torch.float64).squeeze()
    x0 = _as_tensor("x0", x0, dtype)
    x0 = x0.reshape(1) if x0.ndim == 0 else x0
    _check_model(f, theta.detach(), tau.detach(), x0.detach())

    x = AdjointMethod.apply(theta, tau, x0, f, _count_steps(float(T), float(dt)), float(dt))
    if not x.isfinite().all():
        time = dt * int(x.isfinite().all(dim=1).sum())
        raise FloatingPointError(f"x is not finite at t = {time:g}. Check f, or try a smaller dt.")
    return x


# The method ends here. The rest checks the arguments.


def _as_tensor(name: str, value: object, dtype: torch.dtype) -> Tensor:
    if isinstance(value, list | tuple) and value:  # Stacking keeps the gradients of the entries.
        return torch.stack([_as_tensor(name, entry, dtype) for entry in value])
    try:
        tensor = torch.as_tensor(value, dtype=dtype)
    except TypeError:
        raise TypeError(f"{name} must be a tensor or numbers, not {value!r:.60}.") from None
    if not tensor.isfinite().all():
        raise ValueError(f"{name} must be finite, but it is {value!r:.60}.")
    return tensor


def _check_model(f: Field, theta: Tensor, tau: Tensor, x0: Tensor) -> None:
    if tau.ndim > 0 or tau < 0:
        raise ValueError(f"tau must be one delay of 0 or more, not {tau.tolist()}.")
    if x0.ndim > 1:
        raise ValueError(f"x0 must be one state, of shape (d,), not {tuple(x0.shape)}.")
    slope = f(x0, x0, theta)
    if not torch.is_tensor(slope) or slope.shape != x0.shape:
        raise ValueError(f"f must return a tensor of x0's shape, ({len(x0)},), not {slope!r:.60}.")
    if slope.requires_grad:
        raise ValueError("f uses a tensor that would get no gradient. Pass it to f inside theta.")


def _count_steps(T: float, dt: float) -> int:
    if not 0 < dt <= T < math.inf:
        raise ValueError(f"The times must be finite, with 0 < dt ≤ T, but dt = {dt} and T = {T}.")
    if T / dt > MAX_STEPS:
        raise ValueError(f"T / dt is {T / dt:.3g} steps, and the limit is {MAX_STEPS:,}. Raise dt.")
    steps = round(T / dt)
    if not math.isclose(steps * dt, T, rel_tol=1e-6):
        raise ValueError(f"dt = {dt} does not divide T = {T}. Take dt = T / {steps}.")
    return steps
