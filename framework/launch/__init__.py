"""Starting, watching and stopping processes: ranks and sweep jobs."""
