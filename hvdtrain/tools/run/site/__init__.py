"""`hvdtrain run` puts this folder on the ranks' `PYTHONPATH`."""
