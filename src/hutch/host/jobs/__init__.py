"""Commands, processes and terminals. Each is a job, and `lifecycle.py` is the life of them all."""
