"""The mathematics of the fast solver. Read `nddekit.textbook` first: this is the same method.

Start with these four:

    forward     the loop over steps
    step        one Runge-Kutta step, and its transpose
    lookups     reading the past, and the transpose of doing so
    sweep       the adjoint λ, carried from the end to the start

The *transpose* of an operation is its `backward()`: it carries λ from the results to the arguments.
The transpose of `x` is called `unx`, and stands beside it. A few more words recur:

    piece       one polynomial of the past, in the fraction u of its width. Each step leaves one
    source      something that can be read at an earlier time: the solution, or a measured input
    segment     a run of a source's pieces between two breakpoints
    lookup      one delayed reading in the equation, such as y = x(t - τ)
    row, bank   a vector the size of the state, and a stack of them
    lane        a further vector that travels beside a row, such as its derivative in a parameter
    slot        where one evaluation of f is recorded, for its transpose

The rest can be read in any order, or skipped:

    methods     the tableaus, and in `conditions` the order conditions that they must meet
    mesh        the past, stored as polynomials
    control     how long the next step is
    tolerance   how large an error each state may have, and in `fading` which may be let go
    resolution  what keeps a pulse from hiding between two stages
    stiffness   when to change to `implicit` steps, whose linear algebra is in `newton`
    breakpoints where the solution is not smooth, so that steps stop there
    crossings   the search for those that a varying delay or a switch makes
    rest        switches that rest on their thresholds
    halts       and those that bring a state to rest there
    ties        corners whose two sides differ only by rounding
    jumps       what a jump in f adds to the gradient
    causes      which of several jumps at one instant a later one moves with
    parts       and how it moves with them all
    onsets      what the infinite slope of a root adds to the gradient
    impulses    doses and events, which make x itself jump, and in `instants` their order
    accuracy    the gradient's own error, and in `refinement` the finer mesh that mends it
    fast_states what stiffness changes in that error
    outcome     why a solve stopped
    problem, settings, work, primitives     what goes in, and what the code is written in

All of it is plain Python, which `nddekit.backends` runs in two ways: compiled by Numba, or over
tensors. It allocates nothing. Each file declares the record that it works on, with the shapes of
its arrays, and `work.Work` gathers those records.
"""
