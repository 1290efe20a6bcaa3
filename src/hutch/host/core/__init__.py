"""What every part of the host stands on: the home, tasks, the clock, dispatch and receipts."""
