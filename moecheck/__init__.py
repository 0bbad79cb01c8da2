"""An accuracy gate for Mixture-of-Experts kernels and quantizers."""
