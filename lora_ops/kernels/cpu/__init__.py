"""The native CPU kernels: C that is built at install, once for each instruction set, and called through ctypes."""
