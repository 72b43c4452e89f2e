"""A DCGAN for weak-lensing convergence maps (Mustafa et al. 2019)."""
