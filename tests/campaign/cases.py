"""Drawing a configuration and its faults. A case follows from the campaign's seed and its own number."""

import random
from dataclasses import dataclass

from tests.campaign.moments import MOMENTS

LAYOUTS = ("ddp", "fsdp", "ddp", "tensor", "ddp", "pipeline", "hsdp")
_PARTS = "tests.campaign.parts"
_CALLBACKS = {
    "ema": {"decay": 0.9},
    "early_stopping": {"patience": 2, "min_delta": 0.01},
    "statistics": {"every": 6},
    "spike_guard": {"threshold": 1.0, "window": 10, "patience": 2, "save_every": 4},
    "gradient_report": {},
    "batch_growth": {"every": 2, "measurements": 3, "largest": 24, "fraction": 100.0},
}


@dataclass(frozen=True)
class Fault:
    kind: str  # SIGKILL, SIGTERM, full disk or size limit
    target: str  # of a signal: parent, job, rank, worker or group
    moment: str
    share: float  # how far into the undisturbed run's moments of that kind, counted from this start
    delay: float  # seconds after the moment; with 0, a process is held there
    damage: bool  # whether the newest checkpoint is then damaged too
    seed: int  # for the details


@dataclass(frozen=True)
class Case:
    name: str
    config: dict
    options: list[str]
    swept: list[str]
    faults: list[Fault]

    @property
    def layout(self):
        return self.options[0].removeprefix("parallel=")

    @property
    def levels(self):
        """The kinds of process, from the top of the family down."""
        return _levels(self.config, self.swept)

    def __str__(self):
        data = self.config["data"]
        facts = [f"ranks={self.config['ranks']}", data["train"]["_target_"].rpartition(".")[2]]
        facts += [f"workers={data['workers']}", f"stages={len(self.config['stages'])}"]
        return " ".join([self.name, *self.options, *facts, *self.swept])


def _levels(config, swept):
    present = {"parent": True, "job": swept, "rank": config["ranks"] > 1, "worker": config["data"]["workers"]}
    return [level for level, there in present.items() if there]


def draw_case(seed, number):
    draw = random.Random(f"{seed}:{number}")
    layout = LAYOUTS[(seed + number) % len(LAYOUTS)]
    ranks = draw.choice({"ddp": [1, 1, 2, 3], "fsdp": [1, 2, 2, 3]}.get(layout, [2, 2, 3]))
    shares_examples = layout in ("tensor", "pipeline")
    dataset = draw.choice(["Indexed", "Indexed", "Shuffled", "Stateful", *["Divided"] * (not shares_examples)])
    accumulation = draw.choice([1, 1, 2, 3])
    callbacks = [name for name in _CALLBACKS if draw.random() < 0.25]
    if shares_examples and "batch_growth" in callbacks:
        callbacks.remove("batch_growth")
    roomy = dataset != "Divided" and ranks * accumulation <= 4 and "batch_growth" not in callbacks
    steps = draw.randint(13, 19)
    stages = {
        "head": {"duration": steps // 3, "freeze": "!head"},
        "all": {"duration": steps - steps // 3, "optimizer": {"lr": 0.003}},
    }
    config = {
        "model": {"_target_": f"{_PARTS}.Model", "batch_norm": layout == "ddp" and roomy},
        "task": {"_target_": "framework.Supervised", "criterion": {"_target_": "torch.nn.CrossEntropyLoss"}},
        "data": {
            "train": {"_target_": f"{_PARTS}.{dataset}", "count": 12 * draw.randint(3, 6) + draw.choice([0, 2, 8])},
            "val": {"_target_": f"{_PARTS}.Indexed", "count": 7},
            "test": draw.choice([None, {"_target_": f"{_PARTS}.Indexed", "count": 5}]),
            "batch_size": 12,
            "workers": min(draw.choice([0, 0, 1, 2]), 4 - ranks),
        },
        "seed": draw.randrange(100),
        "ranks": ranks,
        "threads": 1,
        "duration": steps,
        "stages": stages if draw.random() < 0.3 else {},
        "optimizer": {"lr": 0.02},
        "accumulation": {"steps": accumulation},
        "parallel": {
            "fsdp": {"blocks": "blocks.*"},
            "hsdp": {"shard": draw.choice([1, ranks])},
            "tensor": {"plan": {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}},
            "pipeline": {"schedule": draw.choice(["1f1b", "gpipe"])},
        }.get(layout, {}),
        "callbacks": {name: _CALLBACKS[name] for name in callbacks},
        "log": {"every": draw.choice([1, 2, 5])},
        "evaluate": {"every": draw.choice([5, 7, "30%"])},
        "checkpoint": {"every": draw.choice([1, 3, 5, "0.05s"]), "keep": draw.choice([1, 2, 2, 3])},
    }
    options = [
        f"parallel={layout}",
        f"precision={draw.choice(['fp32', 'fp32', 'fp64', 'bf16', 'fp16'])}",
        f"optimizer={draw.choice(['adamw', 'adamw', 'sgd', 'muon'])}",
        f"scheduler={draw.choice(['constant', 'cosine_warmup', 'wsd', 'plateau'])}",
        f"callbacks=[{','.join(callbacks)}]",
    ]
    swept = ["-m", "seed=1,2", f"sweep.jobs={draw.randint(1, 2)}"] if draw.random() < 0.2 else []
    count = draw.randint(8, 12)
    faults = [_draw_fault(draw, _levels(config, swept), 1.3 / count) for _ in range(count)]
    faults.sort(key=lambda fault: fault.moment == "export")  # little else is left to do after it
    return Case(f"{seed}:{number}", config, options, swept, faults)


def _draw_fault(draw, levels, reach):
    kind = draw.choice(["SIGKILL"] * 5 + ["SIGTERM"] * 3 + ["full disk"] * 2 + ["size limit"])
    target = draw.choice([*levels, *levels[1:], *levels[2:], "group"])
    moment = draw.choice([*MOMENTS, "training", "save"])
    share = draw.random() * (0.9 if moment in ("startup", "export") else reach)
    delay = draw.choice([0, 0, draw.uniform(0, 0.003), draw.uniform(0, 0.03)])
    return Fault(kind, target, moment, share, delay, draw.random() < 0.2, draw.getrandbits(32))
