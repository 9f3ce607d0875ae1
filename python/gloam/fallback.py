"""How gloam says that it has left its fast path."""


class FallbackWarning(UserWarning):
    """A call took a slower path, to the same result."""
