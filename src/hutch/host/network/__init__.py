"""A Computer's traffic. `ports` admits previews. `egress` is the proxy by which it reaches the hosts on its allow list:
`policy` decides, `route` dials, and `session` talks. `secrets` changes the requests to some hosts.
"""
