"""HTTP in and out: the protocols, access control and the command line."""
