"""SynCCL in Gloo's place: PyTorch's suite on both, and the lines that docs/pytorch.md gives.

python -m benchmarks.drop_in [suite] [frameworks]

The frameworks need `pip install transformers accelerate lightning`. Nothing is downloaded.
"""

import json
import os
import subprocess
import sys
import tempfile
from typing import Any

from benchmarks.targets import Targets

STEPS = 6
_MARK = "losses "


def _model() -> Any:
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(vocab_size=40, n_embd=16, n_layer=1, n_head=2))


def _samples() -> list[dict[str, Any]]:
    import torch

    rows = (torch.arange(first, first + 8) % 40 for first in range(8 * STEPS))
    return [{"input_ids": row, "labels": row} for row in rows]


def trainer(backend: str) -> list[float]:
    import torch.distributed as dist
    from transformers import Trainer, TrainingArguments

    dist.init_process_group(backend)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=4,
            max_steps=STEPS,
            learning_rate=0.01,
            logging_steps=1,
            use_cpu=True,
        )
        training = Trainer(_model(), arguments, train_dataset=_samples())
        training.train()
    return [entry["loss"] for entry in training.state.log_history if "loss" in entry]


def accelerate(backend: str) -> list[float]:
    import torch
    from accelerate import Accelerator

    torch.distributed.init_process_group(backend)
    accelerator = Accelerator(cpu=True)
    model = _model()
    parts = model, torch.optim.Adam(model.parameters(), 0.01)
    batches = torch.utils.data.DataLoader(_samples(), 4)
    model, optimiser, batches = accelerator.prepare(*parts, batches)
    losses = []
    for batch in batches:
        optimiser.zero_grad()
        accelerator.backward(loss := model(**batch).loss)
        optimiser.step()
        losses.append(accelerator.gather(loss.detach()).mean().item())
    return losses


def lightning(backend: str) -> list[float]:
    import torch
    from lightning import LightningModule, Trainer
    from lightning.pytorch.strategies import DDPStrategy

    losses = []

    class Module(LightningModule):
        def training_step(self, batch: Any) -> Any:
            loss = self.model(**batch).loss
            losses.append(self.all_gather(loss.detach()).mean().item())
            return loss

        def configure_optimizers(self) -> Any:
            return torch.optim.Adam(self.parameters(), 0.01)

    module = Module()
    module.model = _model()
    strategy = DDPStrategy(process_group_backend=backend)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    training = Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, **options)
    training.fit(module, torch.utils.data.DataLoader(_samples(), 4))
    return losses


def rank(framework: str, backend: str) -> None:
    import torch.distributed as dist

    losses = globals()[framework](backend)
    if dist.get_backend() != backend or dist.get_world_size() != 2:
        sys.exit(f"{framework} ran on {dist.get_backend()}")
    if dist.get_rank() == 0:
        print(f"\n{_MARK}{json.dumps(losses)}")
    dist.barrier()
    dist.destroy_process_group()


def _losses(framework: str, backend: str) -> list[float]:
    torchrun = ["torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    words = ["-m", *torchrun, "-m", "benchmarks.drop_in", "rank", framework, backend]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    printed = subprocess.check_output([sys.executable, *words], env=environment, text=True)
    (line,) = (line for line in printed.splitlines() if line.startswith(_MARK))
    return list(json.loads(line.removeprefix(_MARK)))


def frameworks(targets: Targets) -> None:
    for framework in ("trainer", "accelerate", "lightning"):
        own, gloo = _losses(framework, "synccl"), _losses(framework, "gloo")
        difference = max(abs(a / b - 1) for a, b in zip(own, gloo, strict=True))
        targets.check(f"{framework}: difference from Gloo's losses, ppm", 1e6 * difference, "<", 10)
        targets.check(f"{framework}: last loss over first", own[-1] / own[0], "<", 1)


def suite(targets: Targets) -> None:
    passed = {}
    for backend in ("gloo", "synccl"):
        printed = subprocess.check_output([sys.executable, "-m", "tests.synccl.suite", backend])
        passed[backend] = {name for name, text in json.loads(printed).items() if text == "passed"}
        print(f"{backend} passes {len(passed[backend])} tests")
    only_gloo = passed["gloo"] - passed["synccl"]
    targets.check(f"tests that only Gloo passes {sorted(only_gloo)}", len(only_gloo), "<=", 0)


def main() -> None:
    targets = Targets()
    for part in (suite, frameworks):
        if part.__name__ in sys.argv or not sys.argv[1:]:
            part(targets)
    targets.exit()


if __name__ == "__main__":
    rank(*sys.argv[2:]) if sys.argv[1:2] == ["rank"] else main()
