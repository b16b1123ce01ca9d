"""Running a command so that nothing it writes lasts. The kernel does the work, so it holds for any program.

`supervisor.py` is the process that owns the command. It uses `overlay.py` where it may mount file systems, and
otherwise `guard.py`, which answers the system calls that `seccomp.py` intercepts.
"""
