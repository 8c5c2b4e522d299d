"""The processes of a run: ranks, launchers, the watchdog, workers and Ray."""
