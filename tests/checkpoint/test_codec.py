import json
import threading
from collections import Counter, deque

import numpy as np
import pytest
import torch

from framework import RunError
from framework.checkpoint.codec import decode, encode


def test_state_of_many_kinds_survives_the_codec():
    state = {
        "plain": [1, 2.5, None, "é", float("inf"), 2**80],
        3: (b"\x00\xff", {1, 2}, deque([(1, 2)], 5), Counter({4: 2})),
        ("a", 1): {"tensor": "only a word"},
    }
    arrays = [np.arange(6).reshape(2, 3), np.float32(1.5), torch.arange(3)]
    tensors = {}
    text = json.dumps(encode([state, arrays], "state", tensors))
    restored, (array, scalar, tensor) = decode(json.loads(text), tensors.__getitem__, torch.device("cpu"))
    assert repr(restored) == repr(state)
    assert (array.tolist(), repr(scalar), tensor.tolist()) == ([[0, 1, 2], [3, 4, 5]], repr(arrays[1]), [0, 1, 2])
    with pytest.raises(RunError, match="state/lock is a lock"):
        encode({"lock": threading.Lock()}, "state", {})
