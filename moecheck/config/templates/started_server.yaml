    # `args` are the server's own flags, a word each, as in [--max-model-len, "4096"]. `env` has its variables.
    # --server-arg and --server-env add to them. Keep secrets out: the server inherits your environment.
    # command: [/path/to/program]  # in the place of the engine's own, as for one in another venv
    # start_timeout: 1800  # seconds
