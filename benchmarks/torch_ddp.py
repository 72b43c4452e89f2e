"""One rank of PyTorch's DistributedDataParallel on Gloo, with channels last, fused optimizers and pinned threads.

With the argument `limit`, the processes exchange nothing. With `shard`, each keeps half of AdamW's state.
"""

import os
import sys
from pathlib import Path

import torch
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.torch_models import MODELS
from benchmarks.trials import ADDRESS, RANK, RANKS, Case, TrialTimer, take_cores
from hvdtrain.tools.bench.models import MOMENTUM, RATE, WEIGHT_DECAY


def optimizer_for(case: Case, model: torch.nn.Module) -> torch.optim.Optimizer:
    if case.spec.optimizer == "adamw":
        options = {"lr": RATE, "weight_decay": WEIGHT_DECAY, "fused": True}
        if "shard" in sys.argv:
            return ZeroRedundancyOptimizer(
                model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, **options
            )
        return torch.optim.AdamW(model.parameters(), **options)
    if case.spec.optimizer == "adam":
        return torch.optim.Adam(model.parameters(), RATE, fused=True)
    if case.spec.optimizer == "momentum":
        return torch.optim.SGD(model.parameters(), RATE, MOMENTUM, fused=True)
    return torch.optim.SGD(model.parameters(), RATE)


def train(case: Case, timer: TrialTimer) -> None:
    model = MODELS[case.model]().to(memory_format=torch.channels_last)
    if "limit" not in sys.argv:
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False)
    optimizer, shard = optimizer_for(case, model), TensorDataset(*map(torch.from_numpy, case.examples(seed=RANK)))
    # Whole batches are indexed at once, which spares a Python call for each example.
    batches = torch.utils.data.BatchSampler(torch.utils.data.RandomSampler(shard), case.per_rank, drop_last=True)
    loader = DataLoader(shard, batch_size=None, sampler=batches)
    for _ in range(case.trials):
        for inputs, labels in loader:
            optimizer.zero_grad()
            logits = model(inputs.permute(0, 3, 1, 2) if inputs.ndim == 4 else inputs)
            torch.nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten()).backward()
            optimizer.step()
        timer.end_trial()
    timer.end_case(parameter.detach().numpy() for parameter in model.parameters())


def main() -> None:
    torch.set_num_threads(take_cores())
    if "limit" not in sys.argv:
        rendezvous = Path(os.environ[ADDRESS]).with_name("rendezvous").as_uri()
        torch.distributed.init_process_group("gloo", init_method=rendezvous, rank=RANK, world_size=RANKS)
    timer = TrialTimer()
    for case in timer.cases():
        train(case, timer)


if __name__ == "__main__":
    main()
