import pytest

from llamaloom import Engine
from tests.checkpoints import CHATML
from tests.server import serving

TOOLS = (
    "{% for t in tools or [] %}{{ t|tojson }}\n{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.reasoning_content or '' }}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments|tojson }}}\n'
    "</tool_call>{% endfor %}\n{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


@pytest.fixture(scope="package")
def smollm_server(smollm_f16):
    with serving("-m", smollm_f16, "-c", 2048, "--alias", "smol") as server:
        yield server


@pytest.fixture(scope="package")
def thinking_server(small_file):
    """Its model has random weights, and always begins by reasoning."""
    with serving("-m", small_file, "--chat-template", CHATML + "<think>", "-c", 512) as server:
        yield server


@pytest.fixture(scope="package")
def smollm_engine(smollm_f16):
    with Engine(smollm_f16, n_ctx=512) as engine:
        yield engine


@pytest.fixture(scope="package")
def agent_server(small_file):
    """A random model with two keys, whose template lists tools first and shows every message."""
    flags = "-c", 4096, "-t", 1, "--api-key", "none,other", "--responses-memory", 1, "--temp", 0
    flags += "--frequency-penalty", 5  # Or it would fill a call with white space.
    headers = {"X-API-Key": "none"}
    with serving("-m", small_file, "--chat-template", TOOLS, *flags, headers=headers) as server:
        yield server
