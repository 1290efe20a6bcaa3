"""Commands, processes and terminals, and what they use."""
