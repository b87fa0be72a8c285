"""The service's logs, metrics and traces."""
