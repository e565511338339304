"""What a run shows on the terminal: its plan, its progress and its summary."""
