"""`Ragged` and `TokenBudgetSampler` under Lightning, transformers and `DataParallel`."""

import json
import os
import sys
from itertools import chain

import pytest
import torch
from torch.nn.parallel.scatter_gather import gather, scatter
from torch.utils.data import DataLoader

from nopad import Ragged
from nopad.data import TokenBudgetSampler, collate

pl = pytest.importorskip("pytorch_lightning")
pytestmark = pytest.mark.filterwarnings("ignore")


def trainer(folder, **options):
    quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    options |= dict.fromkeys(quiet, False)
    return pl.Trainer(accelerator="cpu", default_root_dir=folder, num_sanity_val_steps=0, **options)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear, self.epochs = torch.nn.Linear(4, 1), []

    def on_train_epoch_start(self):
        self.epochs.append([])

    def training_step(self, batch):
        self.epochs[-1].append(batch)
        return self.linear(batch["x"]).sum()

    def validation_step(self, batch):
        self.log("mean", batch.mean(1).mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def orders(folder, **options):
    """The samples that each epoch trains on, in order."""
    lengths, model = [1 + 7 * at % 10 for at in range(40)], Model()
    samples = [{"x": torch.zeros(length, 4), "at": at} for at, length in enumerate(lengths)]
    loader = DataLoader(samples, batch_sampler=TokenBudgetSampler(lengths, 12), collate_fn=collate)
    trainer(folder, max_epochs=6, **options).fit(model, loader)
    return [[at for batch in epoch for at in batch["at"].tolist()] for epoch in model.epochs]


def assert_whole_and_all_different(epochs):
    assert [sorted(order) for order in epochs] == [list(range(40))] * 6
    assert len({*map(tuple, epochs)}) == 6


def test_lightning_trains_on_every_sample_in_a_new_order(tmp_path):
    assert_whole_and_all_different(orders(tmp_path))


def test_transformers_trains_on_every_sample_in_a_new_order(tmp_path):
    transformers = pytest.importorskip("transformers")
    lengths, seen = [1 + 7 * at % 10 for at in range(40)], []
    samples = [{"x": torch.zeros(length, 4), "at": at} for at, length in enumerate(lengths)]
    loader = DataLoader(samples, batch_sampler=TokenBudgetSampler(lengths, 12), collate_fn=collate)

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(loader)

        def compute_loss(self, model, batch, **_):
            seen.extend(batch["at"].tolist())
            return model(batch["x"]).sum()

    options = {"num_train_epochs": 6, "use_cpu": True, "save_strategy": "no"}
    Trainer(torch.nn.Linear(4, 1), transformers.TrainingArguments(tmp_path, **options)).train()
    assert_whole_and_all_different([seen[at : at + 40] for at in range(0, len(seen), 40)])


def print_orders_of_two_ranks(folder):
    rank = int(os.fork() == 0)

    class Strategy(pl.strategies.DDPStrategy):
        def setup_distributed(self):  # through a file, so that no port is needed
            self.set_world_ranks()
            store = f"file://{folder}/store"
            torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)

    os.environ["LOCAL_RANK"] = str(rank)
    found = orders(folder, devices=2, strategy=Strategy(), use_distributed_sampler=False)
    os.write(1, f"{found}\n".encode())
    if rank == 0:
        os.wait()


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_lightnings_ranks_share_the_samples(run_python, tmp_path):
    code = "from tests.torch_bridge.test_trainers import *; print_orders_of_two_ranks(sys.argv[1])"
    ranks = map(json.loads, run_python("-c", code, tmp_path, GLOO_SOCKET_IFNAME="lo").splitlines())
    assert_whole_and_all_different([list(chain(*epoch)) for epoch in zip(*ranks, strict=True)])


def test_lightning_weighs_a_logged_mean_by_sequences(tmp_path):
    samples = [torch.zeros(1), torch.zeros(2), torch.zeros(2), torch.ones(9)]
    loader = DataLoader(samples, batch_size=3, collate_fn=collate)
    assert trainer(tmp_path).validate(Model(), loader, verbose=False) == [{"mean": 1 / 4}]


@pytest.mark.parametrize(
    ("precision", "dtype"), [("64-true", torch.float64), ("bf16-true", torch.bfloat16)]
)
def test_lightning_casts_a_ragged_batch(tmp_path, precision, dtype):
    model, samples = Model(), [{"x": torch.randn(3, 4)}, {"x": torch.randn(2, 4)}]
    loader = DataLoader(samples, batch_size=2, collate_fn=collate)
    trainer(tmp_path, max_epochs=1, precision=precision).fit(model, loader)
    [[batch]] = model.epochs
    assert (batch["x"].dtype, batch["x"].lengths.tolist()) == (dtype, [3, 2])


def test_data_parallel_is_refused_on_several_devices():
    x, cpu = Ragged.from_lengths(torch.arange(6.0), [1, 2, 2, 1]), torch.device("cpu")
    assert scatter(x, [cpu])[0] is x
    with pytest.raises(TypeError, match="DataParallel cannot split a Ragged"):
        scatter({"x": x}, [cpu, cpu])
    with pytest.raises(TypeError, match="DataParallel cannot split a Ragged"):
        gather([(x[:2],), (x[2:],)], "cpu")
