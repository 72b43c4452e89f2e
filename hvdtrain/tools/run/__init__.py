"""The side of `hvdtrain run` that is inside a rank: joining the job for a script that does not."""
