"""Processes and machines: the world, placement, launchers, failure and the Horovod build."""
