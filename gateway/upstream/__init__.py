"""Reaching a target through one upstream. What goes wrong becomes a failure record."""
