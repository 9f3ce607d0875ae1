// The signals that ask a run to save and stop: SIGTERM, SIGINT (Ctrl-C) and SIGUSR1, which schedulers send as a
// warning.
#pragma once

#include <csignal>

namespace gloam {

// EX_TEMPFAIL: the run is saved, and the same command with --resume goes on.
inline constexpr int kStoppedStatus = 75;

// From now on they are only recorded. But a second Ctrl-C ends the process at once.
void catch_stop_signals();

// The one that has come since the last call, or 0.
int take_stop_signal();

}  // namespace gloam
