"""Hiding what an overlay does differently from a plain disk."""
