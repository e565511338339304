"""The parts that the loop in `framework.runner` calls. Each owns one piece of a run's state."""
