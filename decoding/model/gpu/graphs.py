"""Records forward passes as CUDA graphs."""

import gc
import logging
import warnings
from collections.abc import Callable

import torch

from decoding.model.gpu.host.shapes import StepShape

logger = logging.getLogger(__name__)


class Graphs:
    """One graph for each shape. They share their temporary memory, as none keeps anything there."""

    def __init__(self) -> None:
        self.by_shape: dict[StepShape, torch.cuda.CUDAGraph] = {}
        self._is_possible = True

    def capture(
        self, shapes: list[StepShape], prepare: Callable[[StepShape], None], forward: Callable[[StepShape], None]
    ) -> None:
        """`prepare` fills the inputs, outside the graph. If a capture fails, no graph is kept."""
        if not self._is_possible:
            return
        # Destroying a graph frees the cuBLAS workspace of its stream, which new graphs might by then be using.
        gc.collect()
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        # The outer context restores the stream even where a failed capture does not.
        with torch.cuda.stream(stream):
            # Compiling kernels and setting up cuBLAS for a stream cannot happen inside a capture.
            for shape in shapes:
                prepare(shape)
                forward(shape)
                stream.synchronize()
            try:
                capturable = []
                for shape in shapes:
                    prepare(shape)
                    if _runs_without_waiting(forward, shape):
                        capturable.append(shape)
                    stream.synchronize()
                if len(capturable) < len(shapes):
                    logger.warning("%d of %d step shapes get CUDA graphs", len(capturable), len(shapes))
                pool = torch.cuda.graph_pool_handle()
                for shape in capturable:
                    graph = torch.cuda.CUDAGraph()
                    with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                        forward(shape)
                    self.by_shape[shape] = graph
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                logger.warning("This model runs without CUDA graphs, so short steps are slower: %s", str(error))
                self._is_possible = False
                self.by_shape.clear()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # steps run on another stream, which cannot reuse this one's cached blocks


def _runs_without_waiting(forward: Callable[[StepShape], None], shape: StepShape) -> bool:
    """False if the forward pass syncs with the host, as dynamic RoPE does, and experts in all but short steps.

    A capture would raise there, and can leave PyTorch's allocator believing that it is still under way.
    """
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        forward(shape)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return False
    finally:
        torch.cuda.set_sync_debug_mode(mode)
    return True
