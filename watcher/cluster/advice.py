"""Turning the server's refusals into messages that name the cure."""

import json
import re
from collections.abc import Sequence

from watcher.model.errors import ApiError, ConfigError


def unauthorized(server: str) -> ConfigError:
    return ConfigError(
        f"{server} rejected the credentials (401 Unauthorized).\n"
        "Log in again, or choose other credentials with --kubeconfig or --context."
    )


def forbidden(
    error: ApiError, group: str, plural: str, where: str, verbs: Sequence[str], alternative: str = ""
) -> ConfigError:
    said = re.search(r'User "([^"]+)" cannot (\w+) resource "([^"]+)"', error.message)
    if said and said[3] == plural:
        cause = f"{said[1]} may not {said[2]} {plural}{where} (403 Forbidden)."
    else:
        cause = f"the server refused access to {plural}{where}: {error}."
    rule = f'apiGroups ["{group}"], resources ["{plural}"], verbs {json.dumps(list(verbs))}'
    return ConfigError(f"{cause}\n{f'{alternative}, or grant' if alternative else 'Grant'}: {rule}.")
