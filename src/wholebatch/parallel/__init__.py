"""The only code that knows how a model is spread over processes."""
