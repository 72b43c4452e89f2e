"""Timings of the training step against its peers. `make bench` runs them."""
