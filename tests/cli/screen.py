"""A terminal emulator, and the chat in a pseudo-terminal that is connected to it."""

import json
import os
import sys

import pyte

from tests.cli import COMMAND

ROWS, COLUMNS = 12, 100


class Screen(pyte.HistoryScreen):
    def __init__(self, columns=COLUMNS):
        super().__init__(columns, ROWS, history=10_000)
        self.feed = pyte.Stream(self).feed

    def rows(self):
        """Those that scrolled off, and those on the screen."""
        return [*self.history.top, *(self.buffer[y] for y in range(self.lines))]

    def text(self):
        lines = ("".join(row[x].data for x in range(self.columns)).rstrip() for row in self.rows())
        return "\n".join(lines).rstrip()

    def cell(self, word):
        """The first character of a word, with its style."""
        lines = zip(self.rows(), self.text().split("\n"), strict=False)
        return next(row[line.index(word)] for row, line in lines if word in line)


class Chat:
    """`llamaloom run` as a user sees it. Its working folder is also its home for state."""

    def __init__(self, folder, *flags):
        import pexpect

        env = {k: v for k, v in os.environ.items() if k not in ("NO_COLOR", "COLUMNS", "LINES")}
        env |= {"TERM": "xterm", "XDG_STATE_HOME": str(folder / "state")}
        self.folder, self.screen, self.raw = folder, Screen(), ""
        self.process = pexpect.spawn(
            sys.executable,
            [*COMMAND[1:], "run", *map(str, flags)],
            cwd=folder,
            env=env,
            encoding="utf-8",
            dimensions=(ROWS, COLUMNS),
        )
        self.process.delaybeforesend = None
        self.screen.write_process_input = self.process.send

    def __enter__(self):
        self.wait_for_prompt("")
        return self

    def __exit__(self, *_):
        self.process.close(force=True)

    def wait(self, condition):
        try:
            while not condition(self.screen.text()):
                self.raw += (data := self.process.read_nonblocking(1 << 16, timeout=120))
                self.screen.feed(data)
        except Exception as error:
            raise AssertionError(self.screen.text()) from error

    def wait_for_prompt(self, before):
        """Return what was shown between the prompt that ended `before` and a new, empty one."""
        self.wait(lambda text: len(text) > len(before) and text.endswith("\n>"))
        return self.screen.text()[len(before) : -1].strip()

    def type(self, keys):
        """Type and press Enter. Returns what follows the line that the prompt was on."""
        before = self.screen.text()
        self.process.send(f"{keys}\r")
        return self.wait_for_prompt(before).partition("\n")[2]

    def script(self, answer):
        self.type(f"/set choices {json.dumps([answer])}")

    def messages(self):
        assert "saved" in self.type("/save chat.json")
        return json.loads((self.folder / "chat.json").read_text())["messages"]

    def contents(self):
        return [message["content"] for message in self.messages()]

    def quit(self, keys):
        import pexpect

        self.process.send(keys)
        self.process.expect(pexpect.EOF, timeout=120)
        self.process.close()
        return self.process.exitstatus
