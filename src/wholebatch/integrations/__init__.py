"""The exact step inside other frameworks. Each module imports only its own."""

__all__: list[str] = []
