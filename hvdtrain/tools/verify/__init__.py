"""`hvdtrain verify`: whether a script computes on several ranks what it does on one."""
