"""Op offload: whether a host weight is repacked for the CPU, or copied to a GPU for prefill.

A GPU can fetch a weight for a large batch only in the file's layout, in which the CPU is slower
for single tokens. The rates are round figures for a desktop with a PCIe card. They decide for a
request of one full batch of prompt, and an answer a quarter as long.
"""

from .plan import Threads

_BUS = 12e9  # Bytes a second.
_BATCH_RATE = 20e9  # Bytes of weights times tokens that a thread multiplies in a second.
_THREAD_BANDWIDTH, _MAX_BANDWIDTH = 5e9, 50e9
_PLAIN_LAYOUT_COST = 0.25


def worth_offloading(share: float, batch: int, threads: Threads) -> bool:
    """`share` is how much of the weight a token uses. A batch needs nearly all of it."""
    saved = batch * share / (threads.prefill * _BATCH_RATE) - 1 / _BUS
    bandwidth = min(threads.decode * _THREAD_BANDWIDTH, _MAX_BANDWIDTH)
    return saved > batch / 4 * share / bandwidth * _PLAIN_LAYOUT_COST
