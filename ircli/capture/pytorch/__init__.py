"""Records a PyTorch script. Compute is seen by a dispatch mode, and communication at c10d's operators."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ircli.capture.link import Job, Link

if TYPE_CHECKING:
    from ircli.capture.rank import Recorder


def start(job: Job, link: Link) -> Recorder:
    """Sets the environment that torchrun gives on one machine. Nothing listens at its address."""
    rank, world = str(link.rank), str(job.world)
    os.environ.update(RANK=rank, LOCAL_RANK=rank, ROLE_RANK=rank, GROUP_RANK="0", ROLE_NAME="default")
    os.environ.update(WORLD_SIZE=world, LOCAL_WORLD_SIZE=world, ROLE_WORLD_SIZE=world, GROUP_WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500", TORCHELASTIC_RUN_ID="capture")
    os.environ.update(TORCHELASTIC_RESTART_COUNT="0", TORCHELASTIC_MAX_RESTARTS="0")
    os.environ.update(CUDA_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1", TORCH_COMPILE_DISABLE="1")
    os.environ["USE_HUB_KERNELS"] = "NO"  # or transformers would download compiled kernels for the GPU
    from ircli.capture.pytorch.recorder import ScriptRecorder

    return ScriptRecorder(job, link)
