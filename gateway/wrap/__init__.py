"""Running a command with a gateway around it, for `rotagate run`."""
