"""The trace: every layer of a server's own steps, each judged alone on the server's own inputs."""
