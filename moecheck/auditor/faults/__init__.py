"""The faults that `--inject` and `selftest` make. No detector imports them."""
