"""Times the real server over HTTP, with scripted replies: `python -m benchmarks.serving`."""
