"""Speed and memory, beside llama.cpp. Run `python -m benchmarks` from the top of the clone."""
