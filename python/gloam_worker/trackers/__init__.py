"""Reports a run to experiment trackers, each through its own client and in a process of its own."""
