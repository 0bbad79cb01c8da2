"""The audit, for any engine that offers `protocol.EngineLayer`. It needs only torch and safetensors."""
