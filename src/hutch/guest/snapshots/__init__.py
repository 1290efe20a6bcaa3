"""Taking snapshots, and comparing them."""
