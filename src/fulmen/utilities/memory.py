"""Recognising out-of-memory errors, and giving memory back."""

import gc
from typing import Any

import torch

from fulmen.utilities.apply_func import apply_to_collection

# These libraries allocate outside torch's allocator, or swallow its error and report that no algorithm has worked.
_IN_GPU_LIBRARIES = (
    "_STATUS_ALLOC_FAILED",  # cuBLAS, cuDNN, cuSPARSE and cuSOLVER
    "CUFFT_ALLOC_FAILED",
    "_ALLOCATION_FAILED",  # cuDNN 9
    "unable to find an engine to execute this computation",
    "Unable to find a valid cuDNN algorithm",
)


def recursive_detach(in_dict: Any, to_cpu: bool = False) -> Any:
    """The same collection with every tensor cut from its graph, and moved to the CPU if asked."""
    return apply_to_collection(in_dict, torch.Tensor, lambda t: t.detach().cpu() if to_cpu else t.detach())


def _says(exception: BaseException, *phrases: str) -> bool:
    return isinstance(exception, RuntimeError) and all(phrase in str(exception) for phrase in phrases)


def is_cuda_out_of_memory(exception: BaseException) -> bool:
    """Whether a CUDA allocation failed."""
    return _says(exception, "CUDA", "out of memory")


def is_cudnn_snafu(exception: BaseException) -> bool:
    """Whether cuDNN refused an input, as it does when its workspace does not fit."""
    return _says(exception, "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED.")


def is_out_of_cpu_memory(exception: BaseException) -> bool:
    """Whether a host allocation failed."""
    return _says(exception, "DefaultCPUAllocator", "memory")


def is_oom_error(exception: BaseException) -> bool:
    """Whether an error means that the work did not fit in the memory of its device."""
    if isinstance(exception, torch.OutOfMemoryError) or _says(exception, "MPS backend out of memory"):
        return True
    if any(_says(exception, phrase) for phrase in _IN_GPU_LIBRARIES):
        return True
    return is_cuda_out_of_memory(exception) or is_cudnn_snafu(exception) or is_out_of_cpu_memory(exception)


def garbage_collection_cuda() -> None:
    """Collect unreachable tensors and hand cached CUDA memory back to the driver."""
    gc.collect()
    try:
        torch.cuda.empty_cache()
    except RuntimeError as error:
        if not is_oom_error(error):  # the failure that led here may surface once more
            raise


def get_model_size_mb(model: torch.nn.Module) -> float:
    """The size of the tensors in a model's state dict, in megabytes."""
    tensors = (value for value in model.state_dict().values() if isinstance(value, torch.Tensor))
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors) / 1e6
