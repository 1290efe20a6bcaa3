"""A folder of someone's own machine, which `hutch attach` offers over a WebSocket that it dials itself."""
