"""A checkout's round trip: remembering what was sent, and merging back what a Computer has made of it."""
