"""The client for registered endpoints, which speak OpenAI's chat API, as vLLM, Ollama and llama.cpp also do."""
