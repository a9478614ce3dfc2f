import base64
import json
import threading
from types import SimpleNamespace
from urllib.parse import parse_qsl

import pytest

from tests.support.logins import document, encoded, serving, write
from tests.support.signer import Signer
from watcher.cluster.auth.credentials import load_credentials
from watcher.model.errors import ConfigError, Interrupted


def jwt(expires):
    claims = base64.urlsafe_b64encode(json.dumps({"exp": expires}).encode()).decode().rstrip("=")
    return f"e30.{claims}.e30"


def basic(login):
    return f"Basic {base64.b64encode(login.encode()).decode()}"


OLD, NEW = jwt(1_000_000_000), jwt(9_000_000_000)


@pytest.fixture
def issuer(tmp_path):
    authority = Signer()
    issuer = SimpleNamespace(paths=[], answer={"id_token": NEW}, about={}, open=threading.Event())
    issuer.pem, issuer.refresh_token = authority.pem, "hunter2"
    issuer.knows = lambda header, form: header == basic("watcher:")
    issuer.open.set()

    def handle(request):
        issuer.paths.append(request.path)
        issuer.open.wait()
        if request.command == "GET":
            request.reply(200, json.dumps({"token_endpoint": f"{url}/token", **issuer.about}).encode())
            return
        form = dict(parse_qsl(request.body().decode()))
        if (form["grant_type"], form["refresh_token"]) != ("refresh_token", issuer.refresh_token):
            request.reply(400, json.dumps({"error": "invalid_grant", "error_description": form}).encode())
        elif issuer.knows(request.headers["Authorization"], form):
            request.reply(200, json.dumps({"access_token": "a", **issuer.answer}).encode())
        else:
            request.reply(401, json.dumps({"error": str(form)}).encode())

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
        issuer.url = url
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


@pytest.mark.parametrize(
    "knows",
    [
        lambda header, form: header == basic("watcher:a%3Ab+c") and "client_secret" not in form,
        lambda header, form: (
            not header and (form["client_id"], form["client_secret"]) == ("watcher", "a:b c")
        ),
    ],
    ids=["in a header", "in the form"],
)
def test_client_is_named_in_the_way_that_the_issuer_takes(issuer, knows):
    issuer.knows = knows
    assert issuer.load(client_secret="a:b c").current().headers == (("Authorization", f"Bearer {NEW}"),)


def test_authority_may_be_a_file_and_the_issuer_may_end_in_a_slash(issuer, tmp_path):
    (tmp_path / "ca").write_bytes(issuer.pem)
    credentials = issuer.load(
        idp_certificate_authority_data=None,
        idp_certificate_authority=str(tmp_path / "ca"),
        idp_issuer_url=f"{issuer.url}/",
    )
    assert credentials.current().headers == (("Authorization", f"Bearer {NEW}"),)
    assert issuer.paths == ["/.well-known/openid-configuration", "/token"]


def test_refused_refresh_token_is_not_sent_again_in_another_form(issuer):
    with pytest.raises(ConfigError, match="invalid_grant"):
        issuer.load(refresh_token="revoked").current()
    assert issuer.paths.count("/token") == 1


@pytest.mark.parametrize(("token", "cause"), [(OLD, "by this machine's clock"), (None, "no id_token")])
def test_new_refresh_token_is_used_next_time_even_if_its_id_token_was_of_no_use(issuer, token, cause):
    issuer.answer = {"id_token": token, "refresh_token": "next"}
    credentials = issuer.load()
    with pytest.raises(ConfigError, match=cause):
        credentials.current()
    issuer.answer, issuer.refresh_token = {"id_token": NEW}, "next"
    assert credentials.current().headers == (("Authorization", f"Bearer {NEW}"),)


@pytest.mark.parametrize(
    ("config", "replies", "cause"),
    [
        ({"refresh_token": "hunter3"}, {}, r"answered 400 \(invalid_grant\)"),
        ({"client_secret": "hunter3"}, {}, r"answered 401\."),
        ({"refresh_token": None}, {}, "it has no refresh-token"),
        ({"idp_issuer_url": "https://127.0.0.1:port"}, {}, "not of the form"),
        ({"idp_issuer_url": f"https://127.0.0.1:{10**30}"}, {}, "not of the form"),
        ({}, {"answer": {"id_token": "opaque"}}, "not a JWT"),
        ({}, {"answer": {"id_token": jwt(10**400)}}, "not a JWT"),
        ({"idp_certificate_authority_data": "A"}, {}, "authority is not valid"),
        ({"idp_certificate_authority_data": None, "idp_certificate_authority": "absent"}, {}, "read absent"),
        ({}, {"about": {"token_endpoint": 1}}, "sent no token_endpoint"),
        ({}, {"answer": {}}, "sent no id_token"),
    ],
)
def test_failed_renewal_names_its_cause_and_no_secret(issuer, config, replies, cause):
    vars(issuer).update(replies)
    with pytest.raises(ConfigError, match=f"{cause}.*Log in again") as caught:
        issuer.load(**config).current()
    assert "hunter" not in str(caught.value)


def test_refresh_token_is_not_sent_in_the_clear(issuer):
    asked = []
    with serving(asked.append) as plain:
        issuer.about = {"token_endpoint": plain}
        with pytest.raises(ConfigError, match="not of the form https://"):
            issuer.load().current()
    assert asked == []


def test_issuer_is_verified_also_when_no_authority_is_given(issuer):
    with pytest.raises(ConfigError, match=r"could not be renewed.*TLS failed"):
        issuer.load(idp_certificate_authority_data=None).current()
    assert issuer.paths == []


def test_cancel_ends_the_wait_for_a_silent_issuer_and_later_callers_share_that_renewal(issuer):
    issuer.open.clear()
    credentials, cancel = issuer.load(), threading.Event()
    cancel.set()
    for _ in range(3):
        with pytest.raises(Interrupted):
            credentials.current(cancel)
    assert [thread.name for thread in threading.enumerate()].count("watcher-oidc") == 1
    issuer.open.set()
    assert credentials.current().headers == (("Authorization", f"Bearer {NEW}"),)
    assert issuer.paths.count("/token") == 1
