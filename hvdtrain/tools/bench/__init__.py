"""`hvdtrain bench`: how a model scales on this machine or cluster."""
