"""Records a PyTorch module as a program. Only this folder imports torch.

The module runs on PyTorch's fake tensors, which have symbolic shapes and no values, under a
dispatch mode that sees each ATen operator before PyTorch takes it apart. So nothing is computed,
and attention, norms, convolutions, recurrent layers and losses arrive whole.
"""
