"""A pytest plugin: without a GPU, kernels run in Triton's interpreter.

Triton reads the switch when it is imported, and transformers imports it. A conftest would come too late.
"""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
