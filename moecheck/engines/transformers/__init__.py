"""transformers in this process, or on its ranks."""

from moecheck.engines.import_scope import import_hub_kernels

import_hub_kernels()  # before any module here imports transformers
