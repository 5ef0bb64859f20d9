"""llama-cpp-python's interface: `llamaloom.Llama`, and the base that the drop-in shares."""

from ..api import DiskCache, RAMCache, State
from .callbacks import LogitsProcessor as LogitsProcessor
from .callbacks import LogitsProcessorList as LogitsProcessorList
from .callbacks import MinTokensLogitsProcessor as MinTokensLogitsProcessor
from .callbacks import StoppingCriteria as StoppingCriteria
from .callbacks import StoppingCriteriaList as StoppingCriteriaList
from .llama import Llama as Llama

LlamaState, LlamaRAMCache, LlamaDiskCache = State, RAMCache, DiskCache
