"""Number formats of weights and activations. It needs only torch and safetensors."""
