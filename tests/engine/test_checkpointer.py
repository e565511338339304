"""A checkpoint as a mapping of named parts."""

import torch

from framework.loop import Loop
from tests.jobs import classifying
from tests.processes import on_ranks


class Part:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_new_state_is_one_more_entry_and_older_checkpoints_still_load(monkeypatch):
    def train(part, pause_at):
        with monkeypatch.context() as patch:
            parts = Loop.parts
            patch.setattr(Loop, "parts", lambda loop: {**parts(loop), "new": part})
            classifying().run(pause_at)
        return part.state

    def main():
        classifying().run(pause_at=2)
        rank = torch.distributed.get_rank()
        new = Part(count=7, per_rank=[rank], by_parameter={"4.bias": torch.arange(3.0)})
        new.load_state_dict = (from_older := {}).update
        train(new, 4)
        restored = train(Part(), 4)
        return from_older, restored["count"], restored["per_rank"], restored["by_parameter"]["4.bias"].tolist()

    assert on_ranks(2, main) == [({"by_parameter": {}}, 7, [rank], [0, 1, 2]) for rank in range(2)]
