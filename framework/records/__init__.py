"""What a run leaves for people: its directory, result, environment, log and terminal output."""
