"""Previews and terminals while an attached machine is away."""
