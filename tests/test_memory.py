import torch

from rlhf.speed.memory import LARGE, recycled_like


def test_memory_is_reused_only_when_nothing_views_it():
    like = torch.empty(LARGE // 4 + 3)
    view = recycled_like(like, torch.float32)[1:].detach()
    address = view.untyped_storage().data_ptr()
    other = recycled_like(like, torch.float32)
    assert other.data_ptr() != address
    del view
    assert recycled_like(like, torch.float32).data_ptr() == address
