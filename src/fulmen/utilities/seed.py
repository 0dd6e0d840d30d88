"""Seeding, and snapshots of every global random number generator."""

import contextlib
import os
import random
import struct
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fulmen.dialect import current_dialect
from fulmen.utilities.imports import is_installed
from fulmen.utilities.rank_zero import rank_zero_info, rank_zero_only, rank_zero_warn

max_seed_value = 2**32 - 1
min_seed_value = 0

# Accelerators whose generator torch does not manage add theirs here, as (get state, set state, seed).
DEVICE_GENERATORS: dict[str, tuple[Callable[[], Any], Callable[[Any], Any], Callable[[int], Any]]] = {}
_DRAWN_SEEDS: set[int] = set()  # that `seed_everything` picked, for want of one


def _draw_seed() -> int:
    _DRAWN_SEEDS.add(seed := random.randint(min_seed_value, max_seed_value))
    return seed


def chosen_seed() -> int | None:
    """Torch's seed, if the program chose it. One that torch drew by itself has more than 32 bits."""
    seed = torch.initial_seed()
    return seed if seed <= max_seed_value and seed not in _DRAWN_SEEDS else None


def _choose_seed(seed: Any) -> int:
    lenient = current_dialect().lenient_seed
    source = "seed"
    if seed is None:
        source, seed = "PL_GLOBAL_SEED", os.environ.get("PL_GLOBAL_SEED")
    if seed is None:
        seed = _draw_seed() if lenient else 0
        rank_zero_warn(f"seed_everything() got no seed and uses {seed}.")
    with contextlib.suppress(ValueError):
        if min_seed_value <= int(seed) <= max_seed_value:
            return int(seed)
    problem = f"{source}={seed!r} must be a whole number from {min_seed_value} to {max_seed_value}."
    if not lenient:
        raise ValueError(problem)
    rank_zero_warn(f"{problem} A random one is used.")
    return _draw_seed()


def seed_everything(seed: int | None = None, workers: bool = False, verbose: bool = True) -> int:
    """Seed Python, NumPy and torch, here and in the processes that a strategy launches.

    With `workers=True` each data-loading worker of each rank gets a stream of its own.
    """
    seed = _choose_seed(seed)
    if verbose:
        rank_zero_info(f"Seed set to {seed}")
    os.environ.update(PL_GLOBAL_SEED=str(seed), PL_SEED_WORKERS=str(int(workers)))
    random.seed(seed)
    if is_installed("numpy"):
        import numpy as np

        np.random.seed(seed)
    torch.manual_seed(seed)
    for _, _, seed_device in DEVICE_GENERATORS.values():
        seed_device(seed)
    return seed


def reset_seed() -> None:
    """Repeat the last `seed_everything`, if there was one."""
    if (seed := os.environ.get("PL_GLOBAL_SEED")) is not None:
        seed_everything(int(seed), workers=os.environ.get("PL_SEED_WORKERS") == "1", verbose=False)


def pl_worker_init_function(worker_id: int, rank: int | None = None) -> None:
    """Seed a data-loading worker from the loader's base seed, the worker's number and the rank."""
    rank = rank_zero_only.rank if rank is None else rank
    base_seed = torch.initial_seed() - worker_id
    import numpy as np

    sequence = np.random.SeedSequence([base_seed, worker_id, rank])
    np.random.seed(sequence.generate_state(4))
    if current_dialect().lenient_seed:
        for_torch, for_python = (child.generate_state(2, np.uint64).tolist() for child in sequence.spawn(2))
        torch.manual_seed(for_torch[0])
        random.seed(for_python[0] << 64 | for_python[1])
        return
    # MurmurHash3's finaliser and then a linear congruential generator give the seeds that Lightning 2 is seen to set.
    mixed = base_seed << 32 | worker_id << 16 | rank
    for multiplier in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        mixed = (mixed ^ mixed >> 33) * multiplier % 2**64
    words = [mixed ^ mixed >> 33]
    for _ in range(3):
        words.append((words[-1] * 6364136223846793005 + 1) % 2**64)
    torch.manual_seed(words[1])
    random.seed(words[2] << 32 | words[3])


def _torch_devices() -> dict[str, Any]:
    """The accelerators in use. Asking one that is not would start it."""
    devices: dict[str, Any] = {}
    if torch.cuda.is_initialized():
        devices["cuda"] = torch.cuda
    if sys.platform == "darwin" and torch.backends.mps.is_available():
        devices["mps"] = torch.mps
    return devices


def is_generator(value: Any) -> bool:
    """Whether this is a random number generator of Python, NumPy or torch that has a state."""
    numpy = sys.modules.get("numpy.random")
    kinds = (torch.Generator, random.Random, *((numpy.Generator, numpy.RandomState) if numpy else ()))
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


def generator_state(generator: Any) -> Any:
    """One generator's state. NumPy's arrays become bytes, since a weights-only load refuses arrays."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if hasattr(generator, "getstate"):
        version, words, gauss = generator.getstate()
        return version, struct.pack(f"<{len(words)}I", *words), gauss  # as 625 ints, it would slow every save
    return _pack(generator.get_state(False) if hasattr(generator, "get_state") else generator.bit_generator.state)


def set_generator_state(generator: Any, state: Any) -> None:
    """The inverse of `generator_state`."""
    if isinstance(generator, torch.Generator):
        generator.set_state(state.cpu())
    elif hasattr(generator, "setstate"):
        generator.setstate((state[0], struct.unpack(f"<{len(state[1]) // 4}I", state[1]), state[2]))
    elif not hasattr(generator, "set_state"):
        generator.bit_generator.state = _unpack(state)
    else:
        generator.set_state(_unpack(state))


def _pack(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _pack(item) for key, item in value.items()}
    return (value.dtype.name, value.tobytes()) if hasattr(value, "tobytes") else value


def _unpack(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _unpack(item) for key, item in value.items()}
    return sys.modules["numpy"].frombuffer(value[1], value[0]) if isinstance(value, tuple) else value


def rng_state(devices: bool = True) -> dict[str, Any]:
    """A snapshot of the global generators, made of values that a weights-only load accepts."""
    state: dict[str, Any] = {"torch": torch.get_rng_state(), "python": generator_state(random)}
    if "numpy" in sys.modules:
        state["numpy"] = generator_state(sys.modules["numpy"].random)
    if devices:
        state.update({name: device.get_rng_state() for name, device in _torch_devices().items()})
        if "cuda" in state and torch.cuda.device_count() > 1:  # one process may compute on several, as "dp" does
            state["all_cuda"] = torch.cuda.get_rng_state_all()
        state.update({name: get() for name, (get, _, _) in DEVICE_GENERATORS.items()})
    return state


def set_rng_state(state: dict[str, Any]) -> None:
    """Return the global generators to a snapshot."""
    torch.set_rng_state(state["torch"].cpu())
    set_generator_state(random, state["python"])
    if "numpy" in state and is_installed("numpy"):
        import numpy as np

        set_generator_state(np.random, state["numpy"])
    if "all_cuda" in state and torch.cuda.is_initialized():
        torch.cuda.set_rng_state_all([it.cpu() for it in state["all_cuda"][: torch.cuda.device_count()]])
    for name, device in _torch_devices().items():
        if name in state:
            device.set_rng_state(state[name].cpu())
    for name, (_, restore, _) in DEVICE_GENERATORS.items():
        if name in state:
            restore(state[name])


@contextlib.contextmanager
def isolate_rng(include_cuda: bool = True) -> Iterator[None]:
    """Undo, on exit, whatever the block drew from the global generators."""
    before = rng_state(devices=include_cuda)
    try:
        yield
    finally:
        set_rng_state(before)
