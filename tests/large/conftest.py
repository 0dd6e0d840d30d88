import os

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed

# DeepSpeed would otherwise compile its shared-memory operator. Without it, it uses gloo.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
