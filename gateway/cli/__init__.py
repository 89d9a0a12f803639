"""The `rotagate` command."""
