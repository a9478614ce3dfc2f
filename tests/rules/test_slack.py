import pytest

from watcher.rules.destinations.slack import next_gap, text_for
from watcher.rules.notification import Notification, Reference


def note(message, rule="rule", status="firing"):
    return Notification("id", rule, status, message, None, Reference.to({}), 0, "pods")


def test_text_from_the_cluster_makes_no_mention_or_link():
    assert text_for([note("<!channel> & <http://a|b>")]) == "&lt;!channel&gt; &amp; &lt;http://a|b&gt;"


def test_a_large_group_is_counted_whole_and_stays_within_slacks_limit():
    notes = [note("&" * 2000, f"{number % 50:063}") for number in range(1000)]
    lines = text_for(notes).splitlines()
    assert sum(int(line.split(": ")[1].split()[0]) for line in lines[:21]) == 1000
    assert len("\n".join(lines)) < 40_000


@pytest.mark.parametrize("seconds", [0.1, 5, 60])
def test_a_burst_of_500_takes_at_most_10_messages_however_it_is_spread(seconds):
    waiting = [seconds * number / 500 for number in range(500)]
    now, gap, last, messages = 0.0, 1.0, -1e9, 0
    while waiting:
        now = max(now, waiting[0])
        count = sum(at <= now for at in waiting)
        del waiting[:count]
        gap, last, messages = next_gap(gap, now - last, count), now, messages + 1
        now += gap
    assert messages <= 10


def test_the_gap_is_a_second_again_after_a_burst():
    assert next_gap(15, idle=15, count=1) == next_gap(15, idle=60, count=9) == 1
