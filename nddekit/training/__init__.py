"""Gradient descent on a delay, and the tools for studying it: landscapes, Theorem 1, checks."""
