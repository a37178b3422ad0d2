"""HTTP in and out: wire protocols, access control and the command line."""
