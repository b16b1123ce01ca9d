"""The interface of the `grad_cache` package, on wholebatch's step."""

from wholebatch.integrations.grad_cache import functional, loss
from wholebatch.integrations.grad_cache.context_managers import RandContext
from wholebatch.integrations.grad_cache.grad_cache import GradCache

__all__ = ["GradCache", "RandContext", "functional", "loss"]
