"""One file for each way that models write tool calls."""
