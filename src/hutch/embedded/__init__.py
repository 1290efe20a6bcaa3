"""A host inside the caller's own process, with the SDK's face on it."""
