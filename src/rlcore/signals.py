"""The signals that ask a run to stop."""

import signal

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
"""A scheduler sends them to every process of a job. Children outlast them, as the launcher needs."""
