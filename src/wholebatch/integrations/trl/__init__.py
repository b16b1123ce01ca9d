"""TRL's trainers with the exact step and the fast paths. They take TRL's arguments, and those of `WholeBatchMixin`."""

from wholebatch.integrations.require import require

require("trl", "trl")

__all__: list[str] = []
