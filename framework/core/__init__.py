"""What all other layers share: `Loss`, tasks, events, directives, durations, errors, and safe use of files."""
