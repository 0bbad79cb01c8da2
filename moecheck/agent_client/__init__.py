"""moecheck's side of an agent: the transport to its ranks, their topology, and their layers as the audit takes them."""
