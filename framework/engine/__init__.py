"""The parts of the loop, which join the layers below: building a run, its update, and what follows a step."""
