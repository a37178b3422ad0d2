"""What every HTTP request passes through: the API key, load limits, body parsing, error statuses and the log line."""
