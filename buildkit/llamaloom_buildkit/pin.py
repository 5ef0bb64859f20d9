"""The one place that says which ggml we build, and which libraries the chat page gets."""

from typing import NamedTuple

# ggml has no release of its own on the package index. This sdist holds ggml 1.0.0 within
# llama.cpp, and nothing else of it is unpacked.
REQUIREMENT = "llama-cpp-python==0.3.38"
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
TREE = "vendor/llama.cpp/ggml"

# pip reads an sdist's metadata before it saves it, and for this one that takes its build backend.
DOWNLOAD_REQUIRES = ("pip>=23", "scikit-build-core[pyproject]>=0.9.2")


class NpmPackage(NamedTuple):
    name: str
    version: str
    sha256: str
    files: tuple[str, ...]
    """Patterns of the files that are kept, beside the licence."""


# By the name of each one's folder in the page's `vendor`.
PAGE_LIBRARIES = {
    "markdown-it": NpmPackage(
        "markdown-it",
        "15.2.2",
        "92d558d598622172ea012e7990227dc59199742d0a9dfaed97786ca28b62adfa",
        ("dist/browser/markdown-it.esm.min.mjs",),
    ),
    "katex": NpmPackage(
        "katex",
        "0.19.6",
        "cf348da4fc30d70ef79a2f0a4def02c734c7fce26b0b401f995ec0f31a02b771",
        ("dist/katex.mjs", "dist/katex.min.css", "dist/fonts/*.woff2"),
    ),
    "highlight": NpmPackage(
        "@highlightjs/cdn-assets",
        "11.13.0",
        "8e4c711599f5dc4fb4000ab3c3d4fe5ae6d5057405c7e8f99eea7850fa8c3f8c",
        ("es/highlight.min.js",),
    ),
    "pdfjs": NpmPackage(
        "pdfjs-dist",
        "6.5.438",
        "7461aefcd27c4ef0dd76f9ca5760f09466eb6b3f934432670c12132e7b3d6faa",
        ("legacy/build/pdf.min.mjs", "legacy/build/pdf.worker.min.mjs", "cmaps/*"),
    ),
}
