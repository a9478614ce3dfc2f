"""The delivery contract under random faults. `make soak` runs the same for longer, with any seed."""

from tests.support.chaos import Chaos


def test_nothing_is_lost_or_out_of_order_and_each_repeat_has_a_known_id(cluster, tmp_path):
    with Chaos(cluster, tmp_path / "journal.db", seed=1) as chaos:
        chaos.run([*chaos.kills, *chaos.resets, chaos.restart_server, chaos.restart_server_while_dead])
        counts = chaos.finish()
    print(counts)
    assert counts["repairs"] >= 1
