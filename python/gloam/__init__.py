"""The Python side of gloam, a trainer for the GLM-5 model family."""
