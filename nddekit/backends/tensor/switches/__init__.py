"""Jumps and forcing in a field that is written in PyTorch.

An equation shows its switches in its formula. A field shows them only as it runs, so its calls are
watched. A *switch* is an operation such as `g > 0`, `sign(g)` or `floor(g)`. Each entry of its
*argument* g lies in one *cell*, which the *level* numbers. Within a step the levels are *held*, so
that f is smooth. The step ends where an entry leaves its cell, and the jump of f there is given
the same gradient as in `nddekit.engine.jumps`.

    operations  which of PyTorch's operations are switches, and which have a scale in time
    reading     one watched call
    gates       corners behind which f may jump
    quotients   those that are signs, and those that may hide a jump
    locating    when an entry first leaves its cell
    seams       or has left it between two steps
    evidence    whether f really jumps there, as it does not for `where(h > 0, h, 0)`
    rests       crossings that only seem to have a speed
    register    which switches are held
    squeeze     which steps may have passed over a jump that no operation shows
    pulses      how far the functions of time move in a step
    lookout     what the stages of a step may have passed over
    throw       the new levels at a crossing, and the size of the jump
    halts       states that a throw brings to rest on a threshold
    jump_terms  what a jump adds to the gradient
    handover    switches that a solve leaves to the one that continues it
    follower    all of that, step by step
    field       where the engine calls it

A field whose first call shows no switch and no function of time is not watched again.
"""
