"""Every process that moecheck starts, and what is known of one that crashes or hangs."""
