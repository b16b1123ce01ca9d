"""Python imports this as it starts. It sets the device up around the imports that must know of it."""

import os
import sys
from importlib.machinery import PathFinder


def torch(load):
    import simulated_cuda.counts  # noqa: F401 (It loads the back end, which torch looks for only once.)

    load()
    from simulated_cuda import api

    api.install()


def bitsandbytes(load):
    from unittest import mock

    from simulated_cuda import kernels

    with mock.patch("torch.cuda.is_available", lambda: False):  # Or it would look for CUDA's libraries.
        load()
    kernels.forward_bitsandbytes()


class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        around = {"torch": torch, "bitsandbytes": bitsandbytes}.get(name)
        if around and (spec := PathFinder.find_spec(name, path)):
            load = spec.loader.exec_module
            spec.loader.exec_module = lambda module: around(lambda: load(module))
            return spec
        return None


if os.environ.get("CUDA_VISIBLE_DEVICES") != "":
    sys.meta_path.insert(0, Finder)
