"""The version of LLVM, and the lock that every use of it takes."""

import threading

import llvmlite
import llvmlite.binding as binding

from gradloom.backends.forking import hold_while_forking

VERSION = f"llvmlite {llvmlite.__version__}"

# LLVM's global context is for one thread at a time.
lock = threading.RLock()
# llvmlite's own lock is also held outside ours, whenever one of its objects is freed.
hold_while_forking(getattr(binding.ffi.lib, "_lock", lock))
hold_while_forking(lock)
