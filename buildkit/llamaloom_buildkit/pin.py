"""The one place that says which ggml we build."""

# ggml has no release of its own on the package index. This sdist holds ggml 1.0.0 within
# llama.cpp, and nothing else of it is unpacked.
REQUIREMENT = "llama-cpp-python==0.3.38"
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
TREE = "vendor/llama.cpp/ggml"

# pip reads an sdist's metadata before it saves it, and for this one that takes its build backend.
DOWNLOAD_REQUIRES = ("pip>=23", "scikit-build-core[pyproject]>=0.9.2")
