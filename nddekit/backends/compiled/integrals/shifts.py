"""How an integrand's leap moves with the jumps of the solve; see `engine.parts`."""

from nddekit.engine.causes import instant_of
from nddekit.engine.primitives import Bank

from ..jit import shared
from ..memory import CompiledWork


@shared
def move_with(
    w: CompiledWork, jump: int, factor: float, leap: Bank, out: Bank, i: int, backward: int
) -> None:
    """out[i] gains factor leap[0] times the jump's shift, or the transpose. leap[0] is scaled."""
    w.rows.put(leap, 0, factor, leap, 0)
    if backward:
        w.field.undisplace(jump, out, i, leap, 0)
    else:
        w.field.displace(jump, out, i, leap, 0)


@shared
def move_with_part(
    w: CompiledWork, jump: int, size: float, leap: Bank, out: Bank, i: int, backward: int
) -> None:
    """The same for the shift of the part that was weighed last, which has this size."""
    first, end = instant_of(w, jump)
    scaled = size
    for k in range(first, end):
        if w.jumps.share[k] != 0:
            move_with(w, k, w.jumps.share[k] / scaled, leap, out, i, backward)
            scaled = w.jumps.share[k]
