from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from framework import Skip
from framework.callbacks import EMA
from framework.optim import FP64
from framework.parallel import DDP, FSDP
from tests.engine.scripted_callbacks import at, calling, interrupt_at
from tests.jobs import assert_weights, classifying, network, points, result, weights
from tests.processes import on_ranks


@pytest.mark.parametrize(("ranks", "parallel"), [(1, DDP()), (3, DDP()), (2, FSDP())], ids=["single", "ddp", "fsdp"])
def test_the_average_is_torchs_and_serves_evaluation_and_export_across_a_resume(ranks, parallel):
    torch.manual_seed(0)
    model, (inputs, targets) = network(0.0).double(), points(30).tensors
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7))
    for step in (0, 1, 3, 4):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs[6 * step :][:6].double()), targets[6 * step :][:6]).backward()
        optimizer.step()
        average.update_parameters(model)

    def train():
        for more in ([interrupt_at(2)], []):
            callbacks = [EMA(0.7, warmup=False), at("on_batch_ready", {3: Skip("test")}), *more]
            options = {"precision": FP64(), "clipping": None, "duration": 5, "parallel": parallel}
            data = {"batch_size": 6, "shuffle": False}
            classifying(model=partial(network, 0.0), data=data, callbacks=callbacks, **options).run()

    on_ranks(ranks, train)
    assert_weights("run", average.module, 1e-10)
    inputs, targets = points(9, 1).tensors
    assert result()["metrics"]["val/loss"] == pytest.approx(F.cross_entropy(average(inputs.double()), targets).item())


def test_the_averages_warm_up_and_interval():
    seen = {}
    look = calling("on_step_done", lambda event: seen.update({event.step: event.model[0].bias.detach().clone()}))
    classifying(duration=6, callbacks=[EMA(0.4, every=2), look]).run()
    expected = seen[2].lerp(seen[4], 1 - (5 / 14) ** 2).lerp(seen[6], 1 - 0.4**2)
    torch.testing.assert_close(weights()["0.bias"], expected)
