"""The chat template and the vocabulary file of RWKV's World models."""

import ast

from llamaloom.hookspecs import NamedTemplate, TokenKind
from llamaloom_tokenizers.conversion import VocabularyConverter

VOCABULARY = "rwkv_vocab_v20230424.txt"


class WorldTemplate(NamedTemplate):
    source = (
        "{% for message in messages %}"
        "{{ message.role | capitalize }}: {{ message.content }}\n\n"
        "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
    )
    stop = ("\n\nUser:",)


class WorldConverter(VocabularyConverter):
    """Each line of the file has an id, a Python literal of the token, and its length in bytes."""

    files = (VOCABULARY,)

    def read_vocabulary(self, checkpoint, tokens):
        if not (checkpoint.folder / VOCABULARY).exists():
            return None
        tokens.put(0, "<s>", TokenKind.CONTROL)
        with checkpoint.interpreting(VOCABULARY):
            for line in checkpoint.read_bytes(VOCABULARY).splitlines():
                id, rest = line.decode().split(" ", 1)
                try:
                    token = ast.literal_eval(rest.rpartition(" ")[0])
                except SyntaxError:
                    raise ValueError(f"token {id} is not a literal") from None
                data = token.encode() if isinstance(token, str) else token
                tokens.put(int(id), repr(data)[2:-1], TokenKind.NORMAL)
        return {"model": "rwkv", "add_bos_token": False}
