import subprocess
import sys

COMMAND = [sys.executable, "-m", "llamaloom"]


def llamaloom(*arguments, stdin=b"", env=None):
    """Run the command as a user would. No input may ever give a traceback or a signal."""
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, env=env, timeout=300
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode >= 0, done.stderr
    return done
