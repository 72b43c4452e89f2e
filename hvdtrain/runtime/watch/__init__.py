"""Seeing to it that a job ends when a rank fails, leaves, stalls or is told to stop."""
