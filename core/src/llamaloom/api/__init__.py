"""The native API, and the path from inputs to requests that every entry point takes."""

from ..engine.results import Chunk as Chunk
from ..engine.results import Completion as Completion
from ..engine.results import Score as Score
from ..engine.results import Timings as Timings
from ..engine.results import TokenLogprob as TokenLogprob
from ..engine.results import ToolCall as ToolCall
from ..engine.results import Usage as Usage
from ..engine.state.disk_cache import DiskCache as DiskCache
from ..engine.state.format import State as State
from ..engine.state.prompt_cache import RAMCache as RAMCache
from .engine import Engine as Engine
from .openai.shapes import CreateChatCompletionResponse as CreateChatCompletionResponse
from .openai.shapes import CreateCompletionResponse as CreateCompletionResponse
from .openai.shapes import CreateEmbeddingResponse as CreateEmbeddingResponse
from .stream import Stream as Stream
from .tool_loop import ToolRun as ToolRun
