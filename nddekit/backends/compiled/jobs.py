"""What the kernel can be asked to do, and what it answers."""

import numpy as np

SOLVE, SOLVE_SLOPES, DIFFERENTIATE = range(3)
STATUS, CULPRIT, LAG, TIME, STEPS, EVALUATIONS, COLUMNS = range(7)  # of a member's report

# In the parameters, the initial state, the history's pieces and the inputs' pieces. Each is
# (piece, term, member, column), and one with no pieces is not wanted.
Gradients = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
