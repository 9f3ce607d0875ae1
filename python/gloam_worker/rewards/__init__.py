"""Scores the answers of an RL step. Users' functions run in a process of their own, and the shipped ones here."""
