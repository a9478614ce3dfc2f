from tests.support.reconciling import definition, sites  # noqa: F401
