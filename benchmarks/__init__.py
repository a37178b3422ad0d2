"""Measurements that users can rerun."""
