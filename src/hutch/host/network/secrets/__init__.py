"""Secrets and header rules. `store` keeps them, with their values in the `vault`. A Computer's `holdings` come to
`grants` at each host. There `opening` opens the `tls`, which the guest is told to `trust`, and `relay` carries the HTTP
inside: `swapping` puts values into requests, and `blanking` takes them out of replies.
"""
