"""Evaluation and prediction of the MLP, from the call to the result."""

from functools import partial

import torch
from safetensors.torch import save_file
from torch.utils.data import DataLoader

from framework import Data, Runner
from tests.benchmarks import models
from tests.benchmarks.harness import Sample, compare, isolated, now

COUNT, BATCH = 2**17, 64


def _race(title, contenders, options):
    def timed(action):
        torch.manual_seed(0)
        model, dataset = models.mlp().to(options.device), models.points(COUNT)
        began = now()
        loss = action(model, dataset, options.device)
        return Sample(now() - began, loss)

    isolate = {name: partial(isolated, partial(timed, action)) for name, action in contenders.items()}
    compare(f"{title} of {COUNT:,} examples in batches of {BATCH}", isolate, options, "s", 1e-4, rounds=3)


def _batches(dataset, device, tuned):
    batches = zip(*(tensor.split(BATCH) for tensor in dataset.tensors)) if tuned else DataLoader(dataset, BATCH)
    return ([part.to(device) for part in batch] for batch in batches)


def _lightning(model, device):
    import lightning as L

    class Module(L.LightningModule):
        def validation_step(self, batch, _):
            self.log("loss", models.mean_loss(self.model, batch))

        def predict_step(self, batch, _):
            return self.model(batch[0])

    module = Module()
    module.model = model
    return L.Trainer(accelerator=device, devices=1), module


def _runner(model, dataset, device):
    from framework.optim import FP32

    data = Data(val=dataset, batch_size=BATCH)
    predict = lambda model, batch: model(batch[0])  # noqa: E731
    return Runner(model, models.mean_loss, data, predict=predict, device=device, precision=FP32(), directory="run")


def evaluate(options):
    @torch.no_grad()
    def plain(model, dataset, device, tuned):
        losses = [models.mean_loss(model, batch) for batch in _batches(dataset, device, tuned)]
        return float(torch.stack(losses).mean())

    def lightning(model, dataset, device):
        trainer, module = _lightning(model, device)
        return trainer.validate(module, DataLoader(dataset, BATCH))[0]["loss"]

    contenders = {"framework": lambda *given: _runner(*given).evaluate().metrics["val/loss"]}
    contenders |= {
        "plain": partial(plain, tuned=False),
        "plain, tuned": partial(plain, tuned=True),
        "lightning": lightning,
    }
    _race("Evaluation", contenders, options)


def predict(options):
    def ours(*given):
        _runner(*given).write_predictions()

    @torch.no_grad()
    def plain(model, dataset, device, tuned):
        save_file({"outputs": torch.cat([model(batch[0]) for batch in _batches(dataset, device, tuned)])}, "out")

    def lightning(model, dataset, device):
        trainer, module = _lightning(model, device)
        save_file({"outputs": torch.cat(trainer.predict(module, DataLoader(dataset, BATCH)))}, "out")

    contenders = {"framework": ours, "plain": partial(plain, tuned=False), "plain, tuned": partial(plain, tuned=True)}
    _race("Prediction", contenders | {"lightning": lightning}, options)
