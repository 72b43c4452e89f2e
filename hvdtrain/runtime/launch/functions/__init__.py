"""Running a Python function on several ranks, from a process that is none of them.

The caller leaves the call in a folder and starts a supervisor, which starts the ranks. The supervisor is a process of
its own because it takes over signals and reaps every child, which would disturb a notebook's kernel.
"""
