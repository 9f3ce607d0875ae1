"""The text worker: it turns text into tokens and back, and fetches checkpoints, for the C++ program.

Tokens must equal a server's exactly, so this work is left to the libraries that servers use. `protocol` describes the
requests. A row passes through `files` (formats), `layouts` and `messages` (spellings), `template` (text), `turns`
(which text is the assistant's) and `labels` (tokens and loss).
"""
