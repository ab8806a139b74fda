"""Several processes with one in charge.

Rank 0 runs the training loop, grades, logs and pushes. The others do as it says: each order is carried out by every
rank, so all join each reduction and all skip a step together.
"""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState

from deepagents_rl.errors import DarlError

T = TypeVar("T")

_PATIENCE = timedelta(hours=24)
"""The others wait while rank 0 sits out an outage or pushes. A rank that dies is noticed at once."""


class RankLost(DarlError):
    def __init__(self) -> None:
        super().__init__("Another training process ended; its error is above. Run the command again with --resume.")


class Ranks:
    def __init__(self) -> None:
        self.rank, self.size, self._group = 0, 1, None
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            state = PartialState(cpu=not torch.cuda.is_available(), timeout=timedelta(minutes=30))
            self.rank, self.size = state.process_index, state.num_processes
            # Orders travel over gloo: waiting on NCCL spins a core, and never learns that a peer has died.
            self._group = dist.new_group(backend="gloo", timeout=_PATIENCE)

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        box = [value]
        if self.size > 1:
            with _peers():
                dist.broadcast_object_list(box, src=0, group=self._group)
        return box[0]

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            with _peers():
                dist.all_gather_object(values, value, group=self._group)
        return values

    def add_up(self, tensors: Sequence[torch.Tensor]) -> None:
        """Replace each tensor by its sum over the ranks."""
        if self.size > 1:
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            with _peers():
                dist.all_reduce(flat)
            for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(total.view_as(tensor))

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This rank's run of the items. Runs keep a group together, so that its prompt is shared."""
        return items[-(-len(items) * self.rank // self.size) : -(-len(items) * (self.rank + 1) // self.size)]

    def close(self) -> None:
        if self.size > 1:
            dist.destroy_process_group()


@contextmanager
def _peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankLost from error


def is_follower() -> bool:
    """Whether a launcher started this process as a rank other than 0."""
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and int(os.environ.get("RANK", "0")) > 0


@contextmanager
def launched(devices: int | None) -> Iterator[None]:
    """Start a follower for each further device, unless `accelerate launch` or the like has started them."""
    gpus = torch.cuda.device_count()
    size = devices or max(gpus, 1)
    if gpus and size > gpus:
        raise DarlError(f"train.devices is {size}, but only {gpus} GPUs are visible. Lower it, or leave it unset.")
    if size == 1 or "WORLD_SIZE" in os.environ:
        yield
        return
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    world = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "OMP_NUM_THREADS": str(max(torch.get_num_threads() // size, 1)),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    os.environ.update(world, RANK="0", LOCAL_RANK="0")
    torch.set_num_threads(int(world["OMP_NUM_THREADS"]))
    followers = [
        subprocess.Popen(
            [sys.executable, "-m", "deepagents_rl", "train"],
            env=os.environ | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for rank 0 to handle
        )
        for rank in range(1, size)
    ]
    try:
        yield
    finally:
        for follower in followers:
            follower.terminate()
        for follower in followers:
            with suppress(subprocess.TimeoutExpired):
                follower.wait(10)
            follower.kill()
        for name in (*world, "RANK", "LOCAL_RANK"):
            del os.environ[name]
