"""Which rank this process is, and which GPU it sees. Nothing here imports torch, which reads that choice only once."""

import os


def is_follower() -> bool:
    """Whether a launcher started this process as a rank other than 0."""
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and int(os.environ.get("RANK", "0")) > 0


def see_own_gpu_only() -> None:
    """Make this rank's GPU `cuda:0`, which is where threads, transformers and peft put things unless told otherwise."""
    index = int(os.environ.get("LOCAL_RANK", "0"))
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        os.environ["CUDA_VISIBLE_DEVICES"] = str(index)
    else:
        gpus = listed.split(",")
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus[index % len(gpus)].strip()
