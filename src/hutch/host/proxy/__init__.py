"""The proxy by which a Computer reaches the hosts on its list: `policy` decides, `route` dials, `session` talks."""
