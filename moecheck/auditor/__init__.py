"""The audit, for any engine that offers `protocol.EngineLayer`. It needs no engine's library."""
