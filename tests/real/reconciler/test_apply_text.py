"""The server reads an apply as YAML, which folds some characters and forbids others."""

import random

import pytest

from tests.support.objects import custom
from tests.support.reconciling import Scripted
from watcher import Owned

PIECES = [
    *map(chr, [*range(0x21), *range(0x7F, 0xA1), 0xD7FF, 0xE000, 0xFEFF, 0xFFFD, 0xFFFE, 0xFFFF, 0x10FFFF]),
    *"\u2028\u2029\u0085é😀\"'\\/#:,{}[]&*!|>%@`?~-a",
    *(" ", "  ", "\r\n", ": ", '":', " #", "\n---\n", "\u2028--- ", "\\u0085", "\\n", "<<", "null", "0x1F"),
]
WAYS = ["Owned.apply", "apply", "patch", "request"]


def awkward(seed):
    """Each piece alone and between spaces, and then mixtures. YAML also limits the length of a key."""
    chance = random.Random(seed)
    texts = [*PIECES, *(f"a {piece} b" for piece in PIECES)]
    texts += ("".join(chance.choices(PIECES, k=chance.choice((2, 5, 30)))) for _ in range(300))
    texts += ("k" * 1023, "\x7f" * 200, "".join(chance.choices(PIECES, k=2000)))
    numbers = [0, -1, 2**63 - 1, 0.1, 1e-7, 1e100]
    return {"values": texts, "keys": {text: text for text in texts}, "numbers": numbers}


@pytest.mark.parametrize("way", WAYS)
def test_any_text_that_is_applied_is_stored_exactly(sites, api, cluster, way):
    wanted = custom(sites.definition, sites.namespace, "text", spec=awkward(WAYS.index(way)))
    if way == "Owned.apply":
        sites.reconcile = lambda self, owner: self.children.apply(wanted)
        api.create(sites.map("owner"))
        sites.start(type("Applying", (Scripted,), {"children": Owned(sites.kind)}), kind="ConfigMap")
    elif way == "apply":
        cluster.apply(wanted)
    elif way == "patch":
        cluster.patch(sites.kind, "text", wanted, sites.namespace, type="apply")
    else:
        headers = {"content-type": "application/apply-patch+yaml"}
        cluster.request("PATCH", api.path(wanted), wanted, params={"fieldManager": "us"}, headers=headers)
    assert api.get(wanted)["spec"] == wanted["spec"]
