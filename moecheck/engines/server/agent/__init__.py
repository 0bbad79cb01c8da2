"""A server that has an agent. docs/agents.md has the protocol, and `moecheck/agent_client` speaks it."""
