"""The targets of a night."""

from moecheck.config.settings import Settings


class Matrix(Settings):
    backend: list[str] = []
