"""Arithmetic across ranks: collectives, the optimizer, loss terms and keyed randomness."""
