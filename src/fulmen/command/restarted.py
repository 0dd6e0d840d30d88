"""What torchrun starts for `fulmen run --max-restarts` alone: the program, left to start its own ranks."""

import os
import subprocess
import sys

_OF_A_RANK = """RANK LOCAL_RANK GROUP_RANK ROLE_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_WORLD_SIZE ROLE_WORLD_SIZE
MASTER_ADDR MASTER_PORT TORCHELASTIC_RUN_ID TORCHELASTIC_USE_AGENT_STORE""".split()  # noqa: SIM905

if __name__ == "__main__":
    for variable in _OF_A_RANK:
        os.environ.pop(variable, None)
    if os.name == "nt":  # there, exec starts a new process and returns at once
        sys.exit(subprocess.call(sys.argv[1:]))
    os.execv(sys.argv[1], sys.argv[1:])
