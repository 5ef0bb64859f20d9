"""The task: read a book with an MCP tool until the chat is compacted, run a command, and answer.

A reply depends only on its prompt. So the model gets on only if each call reached its tool, and
each result and the summary came back.
"""

import random
import re

from tests.agents.families import Reply

TASK, ANSWER = "Read the llama book.", "The llama book is about wool."
QUESTION, SECOND_ANSWER = "Who wrote the llama book?", "An alpaca wrote it."
DESCRIPTION = "Gives one page of the llama book."
COMMAND, OUTPUT = "cat cover.txt", "fleece42"
SUMMARY = "My bookmark is at page"
_WORDS = ["wool", "grass", "hill", "herd", "loom", "thread", "rain", "path", "stone", "river"]
# A word or two by which each client's request for a title, or for a summary, is known.
_ASKS_FOR_TITLE = re.compile("title generator")
_ASKS_FOR_SUMMARY = re.compile("<summary>|CHECKPOINT|summarization agent")
_SHELLS = {"Bash": "command", "exec_command": "cmd", "bash": "command"}


def page(number):
    """About a thousand tokens."""
    words = random.Random(number).choices(_WORDS, k=1000)
    return f"Llama book, page {number}: {' '.join(words)}"


def reply_to(prompt):
    bookmark = max(map(int, re.findall(rf"{SUMMARY} (\d+)", prompt)), default=0)
    read = max([bookmark, *map(int, re.findall(r"Llama book, page (\d+):", prompt))])
    if _ASKS_FOR_TITLE.search(prompt):
        return Reply("A title is wanted.", "Llamas")
    if _ASKS_FOR_SUMMARY.search(prompt):
        summary = f"{SUMMARY} {read}." + (f" The shell said {OUTPUT}." if OUTPUT in prompt else "")
        tagged = "<summary>" in prompt
        return Reply("I will be brief.", f"<summary>{summary}</summary>" if tagged else summary)
    if QUESTION in prompt:
        return Reply("The cover says so.", SECOND_ANSWER if ANSWER in prompt else "What book?")
    if OUTPUT in prompt:
        return Reply("That is all.", ANSWER)
    if 0 < bookmark < read:
        shell = next(
            name for name in _SHELLS if re.search(rf'["\s:]{name}["{{]|type {name} =', prompt)
        )
        return Reply("Now the shell.", "I will count.", shell, {_SHELLS[shell]: COMMAND})
    if not (named := re.search(r"\w[\w.-]*read_page", prompt)):
        return Reply("It is not there.", "I have no tool for that.")
    tool = named[0]
    if DESCRIPTION not in prompt:  # Claude Code shows an MCP tool only when it is asked for.
        return Reply("I need the tool.", "", "ToolSearch", {"query": f"select:{tool}"})
    # Against the schema's order.
    return Reply(f"Page {read + 1} is next.", "", tool, {"number": read + 1, "book": "llama"})
