"""What `gloam.train` and `gloam.Engine` raise. Each has the message that the `gloam` command would print."""


class Error(Exception):
    """A failure of gloam's, such as a bad row or a missing model."""


class UsageError(Error):
    """An option that is unknown, has a wrong value, or contradicts another."""
