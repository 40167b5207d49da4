"""The count that other tests hold refleet's peaks against."""

import torch

from allocations import allocator_bytes


def test_the_end_of_an_older_block_lowers_no_count():
    blocks = []
    assert allocator_bytes(lambda: blocks.append(torch.empty(1000))) == (4000, 4000)
    assert allocator_bytes(lambda: (blocks.clear(), torch.empty(3000))) == (12000, 0)
