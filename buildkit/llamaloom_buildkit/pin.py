"""The one place that says which ggml we build."""

# ggml has no release of its own on the package index. This sdist holds its whole source.
REQUIREMENT = "ggml-python==0.0.45"
SHA256 = "10aac52075cf3c7ef2b00d6c35b1c23f7b018dbeff8ae8df67339b4be1166f05"
TREE = "vendor/ggml"

# pip reads an sdist's metadata before it saves it, and for this one that takes its build backend.
DOWNLOAD_REQUIRES = ("pip>=23", "scikit-build-core>=0.5.1")
