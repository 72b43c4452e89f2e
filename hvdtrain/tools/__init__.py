"""Commands that look at runs and machines."""
