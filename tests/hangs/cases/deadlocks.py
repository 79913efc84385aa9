"""Mistakes that people report, in which the ranks make different calls in one group. Each job must fail as a deadlock.

A comment such as `# stuck: 0, 2` marks the line that the report must give for those ranks.
"""

import threading

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchmetrics
from accelerate import Accelerator
from parts import Regression, batch, case, loader, monitor, network, sharded_network, trainer
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.nn.parallel import DistributedDataParallel


@case()
def uneven_batches(rank):
    """Rank 1 has one batch more, so nobody joins its last exchange of gradients."""
    model = DistributedDataParallel(network())
    for inputs in loader(batches=3 + rank):
        model(inputs).sum().backward()  # stuck: 1
    dist.barrier()  # stuck: 0


@case(ranks=3)
def batch_skipped_for_nan(rank):
    """One rank skips a batch whose loss is not finite, and so reaches the end of the epoch a step early."""
    model = DistributedDataParallel(network())
    for step, inputs in enumerate(loader(batches=4)):
        loss = model(inputs).sum() * (torch.nan if (rank, step) == (1, 3) else 1)
        if not loss.isfinite():
            continue
        loss.backward()  # stuck: 0, 2
    dist.all_gather_object([None] * 3, loss.item())  # stuck: 1


@case()
def evaluation_through_the_wrapper(rank):
    """Rank 0 evaluates alone, but calls the DDP wrapper, which first broadcasts the buffers of batch norm."""
    model = DistributedDataParallel(nn.Sequential(network(), nn.BatchNorm1d(2)))
    model(batch()).sum().backward()
    if rank == 0:
        with torch.no_grad():
            model.eval()(batch())  # stuck: 0
    dist.barrier()  # stuck: 1


@case()
def layer_unused_on_one_rank(rank):
    """A batch with no targets skips a layer, so that rank never finds its gradients complete and sends none."""

    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, inputs, has_targets):
            return self.head(self.body(inputs)) if has_targets else self.body(inputs)

    model = DistributedDataParallel(Detector())
    loss = model(batch(), has_targets=rank == 0).sum()
    loss.backward()  # stuck: 0
    dist.reduce(loss.detach(), dst=0)  # stuck: 1


@case(ranks=4)
def metric_reduced_on_rank_0(rank):
    """The all-reduce of a metric stands inside the block that only rank 0 runs to print it."""
    accuracy = torch.rand(1)
    if rank == 0:
        dist.all_reduce(accuracy)  # stuck: 0
    dist.barrier()  # stuck: 1, 2, 3


@case(ranks=4)
def mismatch_in_one_pair(rank):
    """One pair of ranks disagrees after a transfer, while a thread prints. The other pair waits for them."""
    pair, _ = dist.new_subgroups(group_size=2)
    threading.Thread(target=monitor, daemon=True).start()
    if rank == 0:
        dist.send(batch(), dst=2)
        dist.barrier(pair)  # stuck: 0
    if rank == 2:
        dist.recv(batch(), src=0)
    dist.all_reduce(batch(), group=pair)  # stuck: 1
    dist.barrier()  # stuck: 2, 3


@case()
def broadcast_from_different_roots(rank):
    """Each rank names itself as the source, so the calls look alike but nobody receives."""
    dist.broadcast(torch.zeros(4), src=rank)  # stuck: 0, 1


@case()
def asynchronous_collective_on_one_rank(rank):
    """Only rank 0 starts an asynchronous all-reduce, and it hangs later, where it waits for the result."""
    if rank == 0:
        work = dist.all_reduce(batch(), async_op=True)
        network()(batch())
        work.wait()  # stuck: 0
    dist.barrier()  # stuck: 1


@case()
def early_stop_with_loader_workers(rank):
    """Each rank decides on an early stop by its own loss. Idle workers and threads of the loader are still alive."""
    model = DistributedDataParallel(network())
    batches = loader(batches=6, num_workers=1, persistent_workers=True)
    for step, inputs in enumerate(batches):
        model(inputs).sum().backward()  # stuck: 1
        if (rank, step) == (0, 2):
            break
    dist.barrier()  # stuck: 0


@case(needs=["fully_shard"])
def fsdp_state_dict_on_rank_0(rank):
    """Only rank 0 asks for the full state dict, which gathers the shards of all ranks."""
    model = sharded_network()
    if rank == 0:
        get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))  # stuck: 0
    dist.barrier()  # stuck: 1


@case(needs=["fully_shard"])
def fsdp_generates_for_longer_on_one_rank(rank):
    """Each forward pass gathers the weights, and one rank's text has more tokens than the other's."""
    model = sharded_network()
    with torch.no_grad():
        for _ in range(2 + rank):
            model(batch())  # stuck: 1
    dist.barrier()  # stuck: 0


@case(needs=["fully_shard"])
def fsdp_checkpoint_on_rank_0(rank):
    """A distributed checkpoint is saved as a plain one would be, by rank 0 alone."""
    model = sharded_network()
    if rank == 0:
        dcp.save(model.state_dict(), checkpoint_id="checkpoint")  # stuck: 0
    dist.barrier()  # stuck: 1


@case(forms_own_group=True)
def lightning_checkpoint_on_rank_0(rank):
    """`save_checkpoint` ends with a barrier, and only rank 0 calls it."""

    class Model(Regression):
        def on_train_epoch_end(self):
            if self.trainer.is_global_zero:
                self.trainer.save_checkpoint("last.ckpt")  # stuck: 0

    trainer().fit(Model(), loader(batches=4))  # stuck: 1


@case(forms_own_group=True)
def lightning_synced_log_on_rank_0(rank):
    """Only rank 0 logs a value with `sync_dist=True`."""

    class Model(Regression):
        def on_train_batch_end(self, *_):
            if self.trainer.is_global_zero:
                self.log("seen", 1.0, sync_dist=True, prog_bar=True)  # stuck: 0

    trainer().fit(Model(), loader(batches=4))  # stuck: 1


@case(forms_own_group=True)
def lightning_metric_computed_on_rank_0(rank):
    """A metric of torchmetrics gathers every rank's state in `compute`, which only rank 0 calls."""

    class Model(Regression):
        def on_train_epoch_end(self):
            mean = torchmetrics.MeanMetric()
            mean.update(1.0)
            if self.trainer.is_global_zero:
                print(mean.compute())  # stuck: 0

    trainer().fit(Model(), loader(batches=4))  # stuck: 1


@case(forms_own_group=True)
def accelerate_gather_on_the_main_process(rank):
    """The evaluation, with its `gather_for_metrics`, stands under `is_main_process`."""
    accelerator = Accelerator(cpu=True)
    model, batches = accelerator.prepare(network(), loader())
    outputs = [model(inputs).detach() for inputs in batches]
    if accelerator.is_main_process:
        accelerator.gather_for_metrics(outputs[0])  # stuck: 0
    accelerator.wait_for_everyone()  # stuck: 1


@case(forms_own_group=True)
def accelerate_waits_in_the_else_branch(rank):
    """The main process saves, and only the others call `wait_for_everyone`."""
    accelerator = Accelerator(cpu=True)
    model = accelerator.prepare(network())
    for _ in range(2):
        accelerator.backward(model(batch()).sum())
    if accelerator.is_main_process:
        accelerator.save(model.state_dict(), "model.pt")
    else:
        accelerator.wait_for_everyone()  # stuck: 1
    accelerator.backward(model(batch()).sum())  # stuck: 0
