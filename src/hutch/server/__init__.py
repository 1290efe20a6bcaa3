"""The host's face on HTTP: routes, tokens, previews and the console."""
