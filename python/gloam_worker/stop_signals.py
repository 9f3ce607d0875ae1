"""The signals that ask a run to save and stop, as in src/base/stop_signals.h."""

import os
import signal

_STOP_SIGNALS = (
    *(signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU),
)


def outlive_stop_signals() -> None:
    """The trainer finishes its step after one, and needs this process for that.

    They are caught and not ignored, because the processes that this one starts must still obey `terminate`.
    """
    for number in _STOP_SIGNALS:
        signal.signal(number, _carry_on)
    os.register_at_fork(after_in_child=_obey)


def _carry_on(*_: object) -> None:
    pass


def _obey() -> None:
    for number in _STOP_SIGNALS:
        if signal.getsignal(number) is _carry_on:
            signal.signal(number, signal.SIG_DFL)
