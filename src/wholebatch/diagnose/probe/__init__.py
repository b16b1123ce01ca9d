"""The code that runs inside the watched processes.

Their Python need not have wholebatch, so `boot/sitecustomize.py` loads this package by path and under another name.
It may import only the standard library, torch and, relatively, itself.
"""
