import asyncio
import io
import logging
import sys

import pytest
import structlog
from structlog.processors import CallsiteParameter, CallsiteParameterAdder, JSONRenderer

from watcher import Reject, Retry, Watcher, WatcherError
from watcher.model.text import describe, format_traceback
from watcher.runtime.logs import logger
from watcher.testing import Harness


class Unprintable:
    def __repr__(self):
        raise RuntimeError("no text")


def broken(*arguments):
    raise RuntimeError("broken")


def closed():
    stream = io.StringIO()
    stream.close()
    return stream


FAULTS = {
    "processor": {"processors": [broken, JSONRenderer()]},
    "renderer": {"processors": [lambda *arguments: 5]},
    "stream": {"logger_factory": lambda name: structlog.PrintLogger(closed())},
}
WRAPPERS = [structlog.make_filtering_bound_logger(0), structlog.stdlib.BoundLogger, structlog.BoundLogger]


@pytest.fixture(autouse=True)
def unconfigured():
    structlog.reset_defaults()
    yield
    structlog.reset_defaults()


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_line_that_cannot_be_logged_goes_to_standard_error(capsys, fault, wrapper):
    structlog.configure(wrapper_class=wrapper, **FAULTS[fault])
    logger(watcher="pods").bind(name="web").warning("it happened", count=3)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("warning it happened watcher='pods' name='web' count=3 (logging failed: ")


def test_async_methods_and_exception_fall_back_too(capsys):
    structlog.configure([broken])
    asyncio.run(logger().ainfo("from a task"))
    try:
        raise KeyError("spec")
    except KeyError:
        logger().exception("caught")
    first, second = capsys.readouterr().err.splitlines()
    assert "from a task" in first
    assert "caught exc_info=KeyError('spec')" in second


def test_plain_line_holds_no_credential_or_escape_code(capsys):
    structlog.configure([broken])
    logger().info("a\n\x1b[2J", password="private", to="https://example.com/private", odd=Unprintable())
    (line,) = capsys.readouterr().err.splitlines()
    assert ("private" in line, line.isprintable(), "<unprintable Unprintable>" in line) == (False, True, True)


def test_logger_factory_that_raises_leaves_a_working_logger(capsys):
    structlog.configure(logger_factory=broken)
    logger().info("it happened")
    first, second = capsys.readouterr().err.splitlines()
    assert "RuntimeError: broken" in first
    assert "it happened" in second


@pytest.mark.parametrize("replacement", [closed(), None])
def test_unusable_sys_stderr_gives_way_to_the_original_and_then_to_silence(monkeypatch, replacement):
    original = io.StringIO()
    monkeypatch.setattr(sys, "stderr", replacement)
    monkeypatch.setattr(sys, "__stderr__", original)
    logger().info("it happened")
    assert "it happened" in original.getvalue()
    original.close()
    assert logger().info("nowhere to go") is None


@pytest.mark.parametrize("wrapper", WRAPPERS[:2])
def test_call_site_is_the_caller_and_the_logger_is_of_the_configured_class(wrapper):
    capture = structlog.testing.LogCapture()
    structlog.configure(
        [CallsiteParameterAdder([CallsiteParameter.FUNC_NAME]), capture],
        wrapper_class=wrapper,
        logger_factory=logging.getLogger,
    )

    async def hook():
        logger().bind(a=1).info("sync")
        await logger().ainfo("async")

    asyncio.run(hook())
    assert [entry["func_name"] for entry in capture.entries] == ["hook", "hook"]
    assert isinstance(logger().bind(a=1), wrapper)


@pytest.mark.parametrize("fault", FAULTS)
def test_watcher_outlives_a_broken_log(capsys, fault):
    class Failing(Watcher):
        kind = "ConfigMap"

        def handle_event(self, event_type, obj, state):
            self.log.info("trying")
            raise [Retry(), ValueError(), Reject("third try")][self.event.attempt - 1]

    structlog.configure(**FAULTS[fault])
    with Harness(Failing) as harness:
        harness.create("a")
        harness.advance(60)
        assert (harness.status.phase, harness.dead_letters[0].reason) == ("running", "third try")
    assert "handle_event crashed" in capsys.readouterr().err


class NoText(WatcherError):
    __str__ = broken


class NoNotes(Exception):
    __notes__ = property(broken)


@pytest.mark.parametrize("error", [NoText(), NoNotes(), SyntaxError("bad", ("file", 1, "x", 5))])
def test_error_that_cannot_be_formatted_is_still_named_with_its_frames(error):
    with pytest.raises(type(error)) as caught:
        raise error
    assert type(error).__name__ in describe(caught.value)
    assert "raise error" in format_traceback(caught.value)


def test_names_that_logging_reserves_reach_it_under_render_to_log_kwargs(caplog, capsys):
    structlog.configure(
        [structlog.stdlib.render_to_log_kwargs],
        wrapper_class=structlog.stdlib.BoundLogger,
        logger_factory=structlog.stdlib.LoggerFactory(),
    )
    logger(name="bound", kind="Pod").warning("pod changed", name="web", message="hello", exc_info=KeyError())

    (record,) = caplog.records
    assert (record.name, record.getMessage(), record.exc_info[0]) == ("watcher", "pod changed", KeyError)
    assert (record.name_, record.message_, record.kind) == ("web", "hello", "Pod")
    assert capsys.readouterr().err == ""
