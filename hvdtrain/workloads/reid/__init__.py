"""Re-identification with the batch-hard triplet loss (Hermans, Beyer and Leibe 2017)."""
