"""Spoilers: the checks of the lessons' exercises, with their right answers and known mistakes.

They live here, a module for each lesson, so that a check cell shows nothing but its call.
"""
