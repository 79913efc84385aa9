"""Mistakes that people report, after which no rank can go on. Each job must fail as a deadlock.

A comment such as `# stuck: 0, 2` marks the line that the report must give for those ranks.
"""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchmetrics
from accelerate import Accelerator
from parts import Regression, batch, case, loader, network, sharded_network, trainer
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.nn.parallel import DistributedDataParallel


@case(needs=["recorder"])
def uneven_batches(rank):
    """Rank 1 has one batch more, so nobody joins its last exchange of gradients."""
    model = DistributedDataParallel(network())
    for inputs in loader(batches=3 + rank):
        model(inputs).sum().backward()  # stuck: 1
    dist.barrier()  # stuck: 0


@case(ranks=3, needs=["recorder"])
def batch_skipped_for_nan(rank):
    """One rank skips a batch whose loss is not finite, and so reaches the end of the epoch a step early."""
    model = DistributedDataParallel(network())
    for step, inputs in enumerate(loader(batches=4)):
        loss = model(inputs).sum() * (torch.nan if (rank, step) == (1, 3) else 1)
        if not loss.isfinite():
            continue
        loss.backward()  # stuck: 0, 2
    dist.all_gather_object([None] * 3, loss.item())  # stuck: 1


@case(needs=["recorder"])
def evaluation_through_the_wrapper(rank):
    """Rank 0 evaluates alone, but calls the DDP wrapper, which first broadcasts the buffers of batch norm."""
    model = DistributedDataParallel(nn.Sequential(network(), nn.BatchNorm1d(2)))
    model(batch()).sum().backward()
    if rank == 0:
        with torch.no_grad():
            model.eval()(batch())  # stuck: 0
    dist.barrier()  # stuck: 1


@case(needs=["recorder"])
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


@case()
def broadcast_from_different_roots(rank):
    """Each rank names itself as the source, so the calls look alike but nobody receives."""
    dist.broadcast(torch.zeros(4), src=rank)  # stuck: 0, 1


@case()
def both_send_first(rank):
    """Two ranks swap tensors, and each sends before it receives."""
    dist.send(batch(), dst=1 - rank)  # stuck: 0, 1
    dist.recv(batch(), src=1 - rank)


@case(ranks=3)
def ring_receives_first(rank):
    """Every rank of a ring waits for its left neighbour before it sends to its right one."""
    dist.recv(batch(), src=(rank - 1) % 3)  # stuck: 0, 1, 2
    dist.send(batch(), dst=(rank + 1) % 3)


@case()
def both_wait_for_irecv(rank):
    """Two ranks swap tensors through handles, and each waits for its receive before it sends."""
    dist.irecv(batch(), src=1 - rank).wait()  # stuck: 0, 1
    dist.isend(batch(), dst=1 - rank).wait()


@case()
def pipeline_expects_one_batch_more(rank):
    """The stages of a pipeline disagree about the number of micro-batches."""
    for _ in range(3 + rank):
        if rank == 0:
            dist.send(batch(), dst=1)
        else:
            dist.recv(batch(), src=0)  # stuck: 1
    dist.barrier()  # stuck: 0


@case()
def new_group_on_rank_0_only(rank):
    """Only rank 0 makes the group that it wants for logging, and waits for the other member to connect."""
    if rank == 0:
        dist.new_group(backend="gloo")  # stuck: 0
    dist.barrier()  # stuck: 1


@case()
def two_groups_in_opposite_order(rank):
    """Both ranks reduce in both groups, but each begins with another group."""
    groups = [dist.new_group(), dist.new_group()]
    for group in groups if rank == 0 else reversed(groups):
        dist.all_reduce(batch(), group=group)  # stuck: 0, 1


@case(ranks=4)
def circle_of_groups(rank):
    """Three ranks each wait for the next in a group of two. No group has a mismatch, and rank 3 is innocent."""
    pairs = [dist.new_group([first, (first + 1) % 3]) for first in range(3)]
    if rank < 3:
        dist.all_reduce(batch(), group=pairs[rank])  # stuck: 0, 1, 2
        dist.all_reduce(batch(), group=pairs[rank - 1])
    dist.barrier()  # stuck: 3


@case(needs=["recorder"])
def asynchronous_collective_on_one_rank(rank):
    """Only rank 0 starts an asynchronous all-reduce, and it hangs later, where it waits for the result."""
    if rank == 0:
        work = dist.all_reduce(batch(), async_op=True)
        network()(batch())
        work.wait()  # stuck: 0
    dist.barrier()  # stuck: 1


@case(needs=["recorder"])
def early_stop_with_loader_workers(rank):
    """Each rank decides on an early stop by its own loss. Idle workers and threads of the loader are still alive."""
    model = DistributedDataParallel(network())
    batches = loader(batches=6, num_workers=1, persistent_workers=True)
    for step, inputs in enumerate(batches):
        model(inputs).sum().backward()  # stuck: 1
        if (rank, step) == (0, 2):
            break
    dist.barrier()  # stuck: 0


@case(needs=["recorder", "fully_shard"])
def fsdp_state_dict_on_rank_0(rank):
    """Only rank 0 asks for the full state dict, which gathers the shards of all ranks."""
    model = sharded_network()
    if rank == 0:
        get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))  # stuck: 0
    dist.barrier()  # stuck: 1


@case(needs=["recorder", "fully_shard"])
def fsdp_generates_for_longer_on_one_rank(rank):
    """Each forward pass gathers the weights, and one rank's text has more tokens than the other's."""
    model = sharded_network()
    with torch.no_grad():
        for _ in range(2 + rank):
            model(batch())  # stuck: 1
    dist.barrier()  # stuck: 0


@case(needs=["recorder", "fully_shard"])
def fsdp_checkpoint_on_rank_0(rank):
    """A distributed checkpoint is saved as a plain one would be, by rank 0 alone."""
    model = sharded_network()
    if rank == 0:
        dcp.save(model.state_dict(), checkpoint_id="checkpoint")  # stuck: 0
    dist.barrier()  # stuck: 1


@case(forms_own_group=True, needs=["recorder"])
def lightning_checkpoint_on_rank_0(rank):
    """`save_checkpoint` ends with a barrier, and only rank 0 calls it."""

    class Model(Regression):
        def on_train_epoch_end(self):
            if self.trainer.is_global_zero:
                self.trainer.save_checkpoint("last.ckpt")  # stuck: 0

    trainer().fit(Model(), loader(batches=4))  # stuck: 1


@case(forms_own_group=True, needs=["recorder"])
def lightning_synced_log_on_rank_0(rank):
    """Only rank 0 logs a value with `sync_dist=True`."""

    class Model(Regression):
        def on_train_batch_end(self, *_):
            if self.trainer.is_global_zero:
                self.log("seen", 1.0, sync_dist=True, prog_bar=True)  # stuck: 0

    trainer().fit(Model(), loader(batches=4))  # stuck: 1


@case(forms_own_group=True, needs=["recorder"])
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


@case(forms_own_group=True, needs=["recorder"])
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
