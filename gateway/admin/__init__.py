"""The admin port: API, metrics and dashboard."""
