// The signals that ask a run to save and stop: SIGTERM, SIGINT and SIGQUIT (from the keyboard), SIGHUP (a closed
// terminal), and SIGUSR1, SIGUSR2, SIGALRM and SIGXCPU, which schedulers send. And SIGPIPE, which must not stop one.
#pragma once

#include <csignal>
#include <functional>

namespace gloam {

// EX_TEMPFAIL: the run is saved, and the same command with --resume goes on.
inline constexpr int kStoppedStatus = 75;

// From now on they are only recorded. But a second Ctrl-C ends the process at once.
void catch_stop_signals();

// The same for Ctrl-C alone, which a conversation takes as the end of an answer. The next one counts as a first.
void catch_next_interrupt();

// A Ctrl-C waits for `work` to end. A child that `work` starts never gets one, though a terminal signals it too.
void with_interrupts_held(const std::function<void()>& work);

// The one that has come since the last call, or 0.
int take_stop_signal();

// From now on a write to a closed socket or pipe fails, instead of ending the process without a word. Gloo and the
// store's server count on this, as Python does it for them. So does a run with steps to save, whose log may be read by
// a `tee` that Ctrl-C has ended. Other commands keep the signal, so that `gloam preview | head` ends quietly.
void survive_broken_pipes();

}  // namespace gloam
