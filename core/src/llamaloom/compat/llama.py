"""`Llama`: llama-cpp-python's interface, with properties and with text in place of bytes."""

from collections.abc import Sequence
from typing import Any

from ..api.input_processor import as_text, listed
from ..api.openai import shapes
from ..engine.requests.pooling_request import PoolingRequest
from ..errors import UnsupportedError
from .texts import TextModel


class LlamaTokenizer:
    """A model's own tokenizer, in the form that the `tokenizer` argument takes."""

    def __init__(self, llama: TextModel) -> None:
        self._model = llama._model

    def tokenize(self, text: str | bytes, add_bos: bool = True, special: bool = True) -> list[int]:
        return self._model.encode(as_text(text), add_special=add_bos, special=special)

    def detokenize(
        self,
        tokens: Sequence[int],
        prev_tokens: Sequence[int] | None = None,
        special: bool = False,
    ) -> bytes:
        return self._model.pieces(tokens, special=special)

    def encode(self, text: str, add_bos: bool = True, special: bool = True) -> list[int]:
        return self.tokenize(text, add_bos, special)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._model.decode(tokens).decode(errors="replace")


class Llama(TextModel):
    """A GGUF model, or a folder of safetensors that is converted on first use.

    Threads may share it, and their completions run together. With `verbose`, progress and timings
    go to standard error.
    """

    def detokenize(
        self, tokens: Sequence[int], decode: bool = True, *, special: bool = False
    ) -> str | bytes:
        """The text of tokens, or its bytes if not `decode`. `special` shows control tokens."""
        data = self._bytes(tokens, None, special=special)
        return data.decode(errors="replace") if decode else data

    def create_embedding(
        self,
        input: str | Sequence[str],
        model: str | None = None,
        encoding_format: str = "float",
        *,
        truncate: bool = False,
        **kwargs: Any,
    ) -> shapes.CreateEmbeddingResponse:
        """Vectors of unit length, as OpenAI's are. "base64" encodes their little-endian floats."""
        if unknown := kwargs.keys() - {"user"}:  # That only names the caller.
            raise UnsupportedError(f"create_embedding does not support {', '.join(unknown)}.")
        requests = self._embeddings(listed(input)[0], normalize=True, truncate=truncate)
        return self._embedding_response(requests, model, encoding_format)

    def embed(
        self, input: str | Sequence[str], normalize: bool = True, *, truncate: bool = False
    ) -> list[Any]:
        """A text's vector, or a list of them for a list of texts."""
        texts, single = listed(input)
        vectors = self._embed(self._embeddings(texts, normalize=normalize, truncate=truncate))
        lists: list[list[Any]] = [vector.tolist() for vector in vectors]
        return lists[0] if single else lists

    @property
    def n_ctx(self) -> int:
        return self._sizes()[0]

    @property
    def n_embd(self) -> int:
        return self._sizes()[1]

    @property
    def n_vocab(self) -> int:
        return self._model.vocab_size

    @property
    def tokenizer(self) -> Any:
        return LlamaTokenizer(self) if self._own_tokenizer is None else self._own_tokenizer

    @property
    def token_bos(self) -> int:
        """Like the next two, it is -1 if the model has none."""
        return self._special("bos")

    @property
    def token_eos(self) -> int:
        return self._special("eos")

    @property
    def token_nl(self) -> int:
        return self._newline

    def _embeddings(
        self, texts: list[Any], *, normalize: bool, truncate: bool
    ) -> list[PoolingRequest]:
        texts = texts if self._own_tokenizer is None else self._tokenized(texts)
        return self._inputs.embeddings(texts, normalize=normalize, truncate=truncate)
