"""Questions to autograd's engine."""

import torch


def is_backward_running() -> bool:
    return torch._C._current_graph_task_id() != -1
