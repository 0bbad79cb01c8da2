"""What runs inside an engine's workers. docs/agents.md has the protocol.

These files are copied to the server's PYTHONPATH. They need Python 3.10, torch and their engine, and no moecheck.
"""
