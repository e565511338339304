"""Optional behaviour, a file each."""
