import base64
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.parse import parse_qs

import pytest

from tests.support.logins import document, encoded, serving, write
from tests.support.signer import Signer
from watcher.cluster.credentials import load_credentials
from watcher.model.errors import ConfigError, Interrupted


def jwt(expires):
    claims = base64.urlsafe_b64encode(json.dumps({"exp": expires}).encode()).decode().rstrip("=")
    return f"e30.{claims}.e30"


OLD, NEW = jwt(1_000_000_000), jwt(9_000_000_000)


@pytest.fixture
def issuer(tmp_path):
    authority = Signer()
    issuer = SimpleNamespace(paths=[], answer={"id_token": NEW}, open=threading.Event())
    issuer.open.set()

    def handle(request):
        issuer.paths.append(request.path)
        issuer.open.wait()
        if request.command == "GET":
            request.reply(200, json.dumps({"token_endpoint": f"{url}/token"}).encode())
        elif parse_qs(request.body().decode())["refresh_token"] == ["hunter2"]:
            request.reply(200, json.dumps({"access_token": "a", **issuer.answer}).encode())
        else:
            request.reply(400, b'{"error": "invalid_grant"}')

    def load(**changes):
        config = {
            "idp-issuer-url": url,
            "idp-certificate-authority-data": encoded(authority.pem),
            "client-id": "watcher",
            "id-token": OLD,
            "refresh-token": "hunter2",
        } | {key.replace("_", "-"): value for key, value in changes.items()}
        user = {"auth-provider": {"name": "oidc", "config": config}}
        return load_credentials(write(tmp_path / "config", document(user)), None, None)

    issuer.load = load
    with serving(handle, authority.server_context(tmp_path)) as url:
        yield issuer
        issuer.open.set()


def test_valid_token_is_used_without_asking_the_issuer(issuer):
    assert issuer.load(id_token=NEW).current().headers == (("Authorization", f"Bearer {NEW}"),)
    assert issuer.paths == []


@pytest.mark.parametrize("extra", [{}, {"refresh_token": "next"}])
@pytest.mark.parametrize("old", [OLD, None])
def test_expired_or_absent_token_is_renewed_once_and_the_file_is_left_alone(issuer, tmp_path, old, extra):
    issuer.answer |= extra
    credentials = issuer.load(id_token=old)
    before = (tmp_path / "config").read_bytes()
    assert credentials.current().headers == (("Authorization", f"Bearer {NEW}"),)
    assert not credentials.refresh(credentials.current())
    assert issuer.paths == ["/.well-known/openid-configuration", "/token"]
    assert (tmp_path / "config").read_bytes() == before


def test_refused_renewal_is_an_error_without_the_token(issuer):
    with pytest.raises(ConfigError, match="Log in again") as caught:
        issuer.load(refresh_token="revoked").current()
    assert "revoked" not in str(caught.value)


def test_issuer_is_verified_also_when_no_authority_is_given(issuer):
    with pytest.raises(ConfigError, match="could not be renewed"):
        issuer.load(idp_certificate_authority_data=None).current()
    assert issuer.paths == []


def test_cancel_ends_the_wait_for_a_silent_issuer(issuer):
    issuer.open.clear()
    cancel = threading.Event()
    with ThreadPoolExecutor() as pool:
        run = pool.submit(issuer.load().current, cancel)
        cancel.set()
        assert isinstance(run.exception(5), Interrupted)
    issuer.open.set()
    for thread in threading.enumerate():
        if thread.name == "watcher-oidc":
            thread.join()
