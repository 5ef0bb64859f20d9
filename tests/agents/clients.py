"""Runs each client with an empty home, a clean environment and the settings of docs/agents.md."""

import json
import os
import re
import socket
import subprocess
from pathlib import Path

from tests.agents.task import COMMAND, OUTPUT
from tests.docs import ROOT, blocks

PAGE = ROOT / "docs" / "agents.md"
PAGE_CONTEXT = 65536


class Client:
    """It believes that the context has `context` tokens, and has the MCP server at `book`."""

    program: str
    """Where npm puts it. The packages' own launchers would need their install scripts."""

    def __init__(self, folder, book, context):
        self.home, self.work = folder / "home", folder / "work"
        self.home.mkdir()
        self.work.mkdir()
        (self.work / COMMAND.split()[-1]).write_text(OUTPUT)
        self.env = {"HOME": str(self.home), "PATH": os.defpath, "PWD": str(self.work)}
        self.book, self.context = book, context
        self.configure()

    def recipe(self, language):
        return blocks(PAGE, language)[-1].replace(str(PAGE_CONTEXT), str(self.context))

    def write(self, name, text):
        assert f"`~/{name}`" in PAGE.read_text()
        (self.home / name).parent.mkdir(parents=True)
        (self.home / name).write_text(text)

    def ask(self, prompt, *, resume=False):
        """The finished process."""
        devices = [name for _, name in socket.if_nameindex()]
        assert devices == ["lo"], "These programs call their makers. Run `tox -e agents`."
        program = min(Path(os.environ["AGENTS_NODE_MODULES"]).glob(self.program))
        return subprocess.run(
            [program, *self.arguments(resume), prompt],
            cwd=self.work,
            env=self.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
        )


class ClaudeCode(Client):
    program = "@anthropic-ai/claude-code-linux-*/claude"

    def configure(self):
        self.env |= dict(re.findall(r"(?m)^export (\w+)=(\S+)", self.recipe("sh")))

    def arguments(self, resume):
        servers = json.dumps({"mcpServers": {"book": {"type": "http", "url": self.book}}})
        flags = ["--mcp-config", servers, "--allowedTools", f"mcp__book,Bash({COMMAND})"]
        return [*flags, *["--continue"] * resume, "--print"]


class Codex(Client):
    program = "@openai/codex-linux-*/vendor/*/bin/codex"

    def configure(self):
        server = f'[mcp_servers.book]\nurl = "{self.book}"\ndefault_tools_approval_mode = "approve"'
        self.write(".codex/config.toml", f"{self.recipe('toml')}\n{server}\n")

    def arguments(self, resume):
        return ["exec", "--skip-git-repo-check", *["resume", "--last"] * resume]


class Opencode(Client):
    program = "opencode-linux-*/bin/opencode"

    def configure(self):
        servers = {"mcp": {"book": {"type": "remote", "url": self.book}}}
        settings = json.loads(self.recipe("json")) | servers
        self.write(".config/opencode/opencode.json", json.dumps(settings))

    def arguments(self, resume):
        return ["run", *["--continue"] * resume]


CLIENTS = {"claude": ClaudeCode, "codex": Codex, "opencode": Opencode}
