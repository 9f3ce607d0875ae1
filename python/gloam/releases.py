"""The releases of transformers whose forward passes gloam's mirror."""

import transformers

TESTED = ("5.17", "5.27")


def installed() -> str:
    """Without its patch number."""
    return ".".join(transformers.__version__.split(".")[:2])


def is_oldest() -> bool:
    """5.17 names, fills and packs by rules that 5.27 has changed."""
    return installed() == TESTED[0]
