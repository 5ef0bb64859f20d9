"""Downloads what the tests need, as they run without a network."""

from huggingface_hub import hf_hub_download

from tests.agents.models import TOKENIZER
from tests.llama_source import template_paths

template_paths()
hf_hub_download(*TOKENIZER)
