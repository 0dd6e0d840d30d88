"""Gradients that are still accumulating go to the rank that writes the checkpoint, and to no other."""

import torch


def tensors_of(rank):
    own = {f"only on {rank}": torch.tensor(rank), "sparse": torch.eye(3).to_sparse() * rank, "empty": torch.empty(0)}
    return own | {"several chunks": torch.arange(5 * 2**20 + rank, dtype=torch.float32), "turned": torch.eye(2, 3).T}


def test_only_the_first_rank_receives_the_others_tensors(on_ranks):
    def gather(fabric):
        gathered = fabric.strategy._gather_for_writer(tensors_of(fabric.global_rank))
        for rank, tensors in enumerate(gathered):
            if tensors is not None:
                torch.testing.assert_close(tensors, tensors_of(rank), rtol=0, atol=0)
        return [tensors is not None for tensors in gathered]

    assert on_ranks(gather, 3) == [[True, True, True], [False, True, False], [False, False, True]]
