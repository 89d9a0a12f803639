"""The admin API from Python."""
