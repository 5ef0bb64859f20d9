"""The real Claude Code, Codex and opencode, on a tiny model that gives scripted replies."""
