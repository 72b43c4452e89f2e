"""Batches, steps, loops, and what a run stores."""
