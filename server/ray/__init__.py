"""Replicas on Ray Serve. Needs `tooljig[ray]`."""
