"""The libraries built from csrc/, through ctypes. Nothing here imports torch."""

from sgg.native.library import Kernel, KernelError, Status, available, bind, status

__all__ = ["Kernel", "KernelError", "Status", "available", "bind", "status"]
