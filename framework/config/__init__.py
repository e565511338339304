"""Finding, composing, validating and instantiating configs."""
