"""What run, record, accept, diff, selftest and resuming do."""
