"""The server's address and credentials, for the readers that have no kubeconfig loader."""

import base64
import http.client
import ssl
from pathlib import Path
from urllib.parse import urlsplit

import yaml


class Access:
    def __init__(self, kubeconfig):
        config = yaml.safe_load(Path(kubeconfig).read_text())
        cluster = config["clusters"][0]["cluster"]
        self.url = cluster["server"]
        self.token = config["users"][0]["user"]["token"]
        if "certificate-authority" in cluster:
            self.authority = (Path(kubeconfig).parent / cluster["certificate-authority"]).read_text()
        else:
            self.authority = base64.b64decode(cluster["certificate-authority-data"]).decode()
        self.headers = {"Authorization": f"Bearer {self.token}"}
        self._tls = ssl.create_default_context(cadata=self.authority)

    def connection(self, timeout=None):
        return http.client.HTTPSConnection(urlsplit(self.url).netloc, context=self._tls, timeout=timeout)
