"""vLLM, SGLang, TensorRT-LLM and llama.cpp, over HTTP. Nothing here imports torch."""
