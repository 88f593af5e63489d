"""Noise in the dynamics: the likelihood of a Kalman filter whose state is the recent past."""
