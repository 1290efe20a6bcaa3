"""Programs of their own, which the host runs on an image that it imports."""
