def schema() -> int:
    """Print the JSON Schema of recipes."""
    from moecheck.config.schema import schema_text

    print(schema_text(), end="")
    return 0
