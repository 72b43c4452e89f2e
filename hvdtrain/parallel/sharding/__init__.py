"""`DistributedOptimizer(shard=True)`: each rank keeps and updates one Nth of the optimizer's state."""
