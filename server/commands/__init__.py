"""The `tooljig` command: `serve` and `check`."""
