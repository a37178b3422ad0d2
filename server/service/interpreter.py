"""Settings of the Python interpreter, for the front's process and the engine's."""

import ctypes
import gc
import platform
import sys


def tune_interpreter() -> None:
    """Once all is loaded."""
    gc.freeze()  # a full collection would otherwise walk every module that is loaded, in mid-step
    gc.set_threshold(20_000)  # a step makes thousands of objects that die with it; the default of 700 would age them
    if platform.libc_ver()[0] == "glibc":  # it would keep the memory of the weights' and tokenizers' earlier copies
        ctypes.CDLL(None).malloc_trim(0)
    # The step loop and the event loop give up the GIL at every tensor operation or system call. Beside a thread that
    # compiles a grammar, they must not wait the default 5 ms to get it back.
    sys.setswitchinterval(0.0002)
