"""Rows that say which answers are good: pairs, and single answers with a label."""
