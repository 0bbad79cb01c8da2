"""moecheck's side of the agents, which `moecheck/agents` has. docs/agents.md has the protocol."""
