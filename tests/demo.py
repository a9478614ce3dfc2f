"""`make demo`: the pod logger, and then a trigger, on a control plane that lasts for this run only."""

import os
import pty
import queue
import re
import shlex
import sys
import threading
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tests.support.environment import ROOT, isolated
from tests.support.waiting import TIMEOUT
from watcher import WatcherError
from watcher.testing import local_cluster
from watcher.testing.process_group import ProcessGroup
from watcher.testing.programs import PROGRAMS, find_program


def show(text: str, style: str = "0") -> None:
    plain = not sys.stdout.isatty() or os.environ.get("NO_COLOR")
    print(text if plain else f"\033[{style}m{text}\033[0m", flush=True)


def heading(text: str) -> None:
    show(f"\n{text}\n", "1")


class Job:
    """A command on a terminal of its own, so that it prints what a person would see."""

    def __init__(self, group: ProcessGroup, words: list[str], label: str) -> None:
        self._name = shlex.join(words)
        self._prefix = f"  {label:>6} | " if label else "  "
        self._style = "36" if label else "2"
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        ours, theirs = pty.openpty()
        tty.setraw(theirs)
        self._process = group.start(words, cwd=ROOT, stdout=theirs, stderr=theirs)
        os.close(theirs)
        threading.Thread(target=self._read, args=[ours], daemon=True).start()

    def show_until(self, text: str) -> str:
        """Show every line up to the one that holds the text, and return that one."""
        for line in self._shown():
            if text in line:
                return line
        raise WatcherError(f"{self._name} ended before it printed {text!r}")

    def finish(self) -> None:
        for _ in self._shown():
            pass
        if status := self._process.wait():
            raise WatcherError(f"{self._name} exited with status {status}")

    def stop(self) -> None:
        self._process.terminate()
        self.finish()

    def _shown(self) -> Iterator[str]:
        try:
            while (line := self._lines.get(timeout=2 * TIMEOUT)) is not None:
                show(self._prefix + line, self._style)
                yield line
        except queue.Empty:
            raise WatcherError(f"{self._name} has printed nothing for {2 * TIMEOUT:g}s") from None

    def _read(self, terminal: int) -> None:
        # Linux reports the end of a terminal as an error.
        with suppress(OSError), open(terminal, errors="replace") as lines:
            for line in lines:
                self._lines.put(re.sub(r"\033\[[0-9;]*m", "", line).rstrip())
        self._lines.put(None)


class Shell:
    """Shows each command as it would be typed, and runs it with this checkout's programs."""

    def __init__(self, group: ProcessGroup, kubectl: str) -> None:
        self._group = group
        self._programs = {
            "kubectl": [kubectl],
            "python": [sys.executable],
            "watcher": [sys.executable, "-m", "watcher"],
        }

    def start(self, line: str, label: str = "") -> Job:
        show(f"$ {line}{' &' if label else ''}", "32")
        program, *arguments = shlex.split(line)
        return Job(self._group, [*self._programs[program], *arguments], label)

    def run(self, line: str) -> None:
        self.start(line).finish()


@contextmanager
def sandbox() -> Iterator[Shell]:
    # Before the home and the proxy settings are put aside, since an install needs them.
    for name in PROGRAMS:
        find_program(name)
    with ProcessGroup("demo-") as group, isolated(group.directory), local_cluster() as cluster:
        os.environ["KUBECONFIG"] = str(cluster.kubeconfig)
        show(f"A real etcd and kube-apiserver run at {cluster.url}.")
        show("Your own cluster and settings are not used. There is no kubelet, so Pods stay Pending.")
        yield Shell(group, str(cluster.program("kubectl")))


def log_pods(shell: Shell) -> None:
    heading("2. Watch Pods with handlers/pod_logger.py")
    logger = shell.start("python -m watcher.run handlers.pod_logger", "logger")
    logger.show_until("watching")
    shell.run("kubectl run web --image=nginx")
    logger.show_until("created")
    shell.run("kubectl label pod web tier=front")
    logger.show_until("modified")
    shell.run("kubectl delete pod web")
    logger.show_until("deleted")
    show("The second `modified` is real: the server stamps a Pod with its deletion time, then removes it.")
    show("$ kill %1", "32")
    logger.stop()


def call_a_function(shell: Shell) -> None:
    heading("3. Call a function for each change, with a trigger")
    shell.run("watcher install")
    echo = shell.start("watcher echo --port 0", "echo")
    url = echo.show_until("listening on").split()[-1]
    serve = shell.start(f"watcher serve --router {url}", "serve")
    serve.show_until("watching")
    shell.run("watcher watch create --name podwatch --function pod-logger --type pod --ns default")
    serve.show_until("watching")
    shell.run("watcher watch wait --name podwatch")
    shell.run("watcher watch list")
    shell.run("kubectl run api --image=nginx")
    echo.show_until("ADDED")
    shell.run("kubectl label pod api tier=back")
    echo.show_until("MODIFIED")
    show("$ kill %2 %1", "32")
    serve.stop()
    echo.stop()


def main() -> int:
    heading("1. Start a control plane on loopback")
    try:
        with sandbox() as shell:
            log_pods(shell)
            call_a_function(shell)
    except WatcherError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    heading("Done. The control plane and its data are gone. README.md shows how to write your own watcher.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
