"""Trackers, DeepSpeed in a hand-written loop, and the rest of what needs other libraries.

Usage: others.py OUT. Each process records its results in OUT/<rank>.pt.
"""

import os
import sys
from pathlib import Path

import accelerate
import datasets
import torch
from accelerate import Accelerator, DataLoaderConfiguration, DeepSpeedPlugin
from accelerate.utils import DummyOptim, DummyScheduler, set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

OUT = Path(sys.argv[1])


def trackers():
    import mlflow
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    os.environ.update(MLFLOW_TRACKING_URI=(OUT / "mlruns").as_uri(), MLFLOW_ALLOW_FILE_STORE="true")
    accelerator = Accelerator(log_with=["tensorboard", "wandb", "mlflow"], project_dir=OUT)
    options = {"wandb": {"mode": "offline", "dir": OUT}}
    accelerator.init_trackers("run", {"lr": 0.5}, options)
    for step in (1, 2):
        accelerator.log({"loss": torch.tensor(step / 4), "step": step}, step=step)
    if not accelerator.is_main_process:
        return accelerator.trackers
    settings = dict(accelerator.get_tracker("wandb", unwrap=True).config)
    mlflow.log_metric("direct", 2.0)
    accelerator.end_training()
    events = EventAccumulator(str(OUT / "run")).Reload().Scalars("loss")
    [run] = mlflow.search_runs(experiment_names=["run"], output_format="list")
    return {
        "tensorboard": [(event.step, event.value) for event in events],
        "mlflow": [
            *map(run.data.metrics.get, ("loss", "direct")),
            run.data.params["lr"],
            run.info.status,
        ],
        "wandb": [settings["lr"], len(list(OUT.glob("wandb/offline-run-*")))],
    }


def regression(plugin, *, from_config=False, resume=False):
    """Five batches an epoch, so that one process gets a stand-in."""
    uneven = DataLoaderConfiguration(even_batches=False)
    accelerator = Accelerator(
        deepspeed_plugin=plugin, gradient_accumulation_steps=2, dataloader_config=uneven
    )
    set_seed(0)
    inputs = torch.randn(10, 4)
    data = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), 2)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def constant(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.5)

    if from_config:
        optimizer = DummyOptim(model.parameters(), lr=0.1, weight_decay=0.01)
        scheduler = DummyScheduler(optimizer, lr_scheduler_callable=constant)
    else:
        scheduler = constant(optimizer := torch.optim.AdamW(model.parameters(), 0.1))
    model, optimizer, scheduler, data = accelerator.prepare(model, optimizer, scheduler, data)
    if resume:
        accelerator.load_state(OUT / "state")
    for epoch in range(resume, 2):
        for inputs, targets in data:
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.mse_loss(model(inputs), targets))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        if epoch == 0:
            accelerator.save_state(OUT / "state")
    return dict(accelerator.get_state_dict(model) or {})


def deepspeed():
    def zero(stage, **sections):
        options = {"stage": stage, "reduce_bucket_size": 1000}
        options["stage3_gather_16bit_weights_on_model_save"] = True
        auto = (
            "train_micro_batch_size_per_gpu",
            "gradient_accumulation_steps",
            "gradient_clipping",
        )
        config = dict.fromkeys(auto, "auto") | {"zero_optimization": options} | sections
        return DeepSpeedPlugin(config, zero3_init_flag=False)

    adam = {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto", "torch_adam": True}}
    return {
        "ddp": regression(None),
        "zero 1": regression(zero(1)),
        "from config": regression(zero(2, optimizer=adam), from_config=True),
        "zero 3": regression(zero(3)),
        "resumed": regression(zero(3), resume=True),
    }


def uneven_files():
    """Each process reads its own files of a stream, and one has fewer rows."""
    rows = datasets.Dataset.from_dict({"id": range(9)}).to_iterable_dataset(3)
    accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(dispatch_batches=False))
    batches = accelerator.prepare(DataLoader(rows, 1))
    return sorted(
        n for batch in batches for n in accelerator.gather_for_metrics(batch)["id"].tolist()
    )


def automatic_device_map():
    import transformers

    model = transformers.AutoModel.from_pretrained("google-t5/t5-small", device_map="auto")
    return model.device.type


def compiled():
    accelerator = Accelerator(dynamo_backend="aot_eager")
    model = accelerator.prepare(nn.TransformerEncoderLayer(4, 1, 4))
    torch._dynamo.utils.counters.clear()
    accelerator.backward(model(torch.ones(2, 4)).sum())
    by_hand = torch.compile(Accelerator().prepare(nn.Linear(1, 1)), backend="aot_eager")
    by_hand(torch.tensor([2.0 * accelerator.process_index])).backward()
    assert by_hand.module.weight.grad == 1
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


records = {"served by Paceline": "paceline" in accelerate.__file__}
for scenario in (trackers, uneven_files, automatic_device_map, compiled, deepspeed):
    records[scenario.__name__] = scenario()
torch.save(records, OUT / f"{os.environ['RANK']}.pt")
