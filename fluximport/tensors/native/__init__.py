"""The native kernel: its C source, its build, and the calls into it."""
