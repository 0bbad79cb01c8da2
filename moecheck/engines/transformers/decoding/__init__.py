"""Generation: `plain` on the architecture's own cache, `packed` for throughput."""
