"""GGUF, the file of llama.cpp and Ollama. Its modules import the `gguf` package late."""
