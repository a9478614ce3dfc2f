"""A release of a library that lacks an attribute that we set is refused by name."""

import httpcore
import pytest

from watcher import Cluster, ConfigError, Watcher


def without(monkeypatch, cls, attribute):
    original = cls.__init__

    def init(self, *arguments, **options):
        original(self, *arguments, **options)
        delattr(self, attribute)

    monkeypatch.setattr(cls, "__init__", init)


def test_httpcore_without_its_backend_fails_the_start(monkeypatch, receiver):
    without(monkeypatch, httpcore.ConnectionPool, "_network_backend")

    with pytest.raises(ConfigError, match=r"httpcore \d.* has no _network_backend"):
        Watcher.start_link(kind="Pod", cluster=Cluster(server=receiver.url))


def test_kubernetes_without_its_pool_manager_gives_no_client(monkeypatch, receiver):
    from kubernetes.client.rest import RESTClientObject

    without(monkeypatch, RESTClientObject, "pool_manager")

    with pytest.raises(ConfigError, match=r"kubernetes \d.* has no pool_manager"):
        Cluster(server=receiver.url).api_client()
