"""Keeping a step short enough that nothing can hide between its stages."""

PHASE, TRANSITION, RATIO = range(3)
