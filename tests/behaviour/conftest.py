from tests.delivery.conftest import logs, start  # noqa: F401
