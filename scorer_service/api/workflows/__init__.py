"""Whole jobs on many rows. `Scorer` and the commands both call them."""
