import pytest

from watcher.model.fields import any_differs, changes, format_path, parse_path


@pytest.mark.parametrize(
    ("text", "path"),
    [
        ("spec.replicas", ("spec", "replicas")),
        (".spec", ("spec",)),
        ("spec.containers[0].image", ("spec", "containers", 0, "image")),
        *(
            (f"labels{key}", ("labels", "a.b/c"))
            for key in ('["a.b/c"]', "['a.b/c']", '."a.b/c"', r".a\.b/c")
        ),
        ("data['say \"hi\"']", ("data", 'say "hi"')),
        ("data.0", ("data", "0")),
    ],
)
def test_path_is_read_and_written_back_in_a_form_that_reads_the_same(text, path):
    assert parse_path(text) == path
    assert parse_path(format_path(path)) == path


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ({"a": 1}, {"a": 1}, []),
        ({"a": 1, "b": 1}, {"a": 2, "c": 0}, [("a", 1, 2), ("b", 1, None), ("c", None, 0)]),
        ({}, {"a": {"b.c": 1}}, [('a["b.c"]', None, 1)]),
        ({}, {"a": {}}, [("a", None, {})]),
        ({"a": [{"b": 1}]}, {"a": [{"b": 2}]}, [("a[0].b", 1, 2)]),
        ({"a": [1]}, {"a": [1, 2]}, [("a", [1], [1, 2])]),
        ({"a": {"b": 1}}, {"a": "b"}, [("a", {"b": 1}, "b")]),
        ({"metadata": {"resourceVersion": "1"}}, {"metadata": {"managedFields": [1]}}, []),
        ({}, {"spec": {"resourceVersion": "1"}}, [("spec.resourceVersion", None, "1")]),
    ],
)
def test_changes_lists_each_field_that_differs_but_no_bookkeeping(old, new, expected):
    assert changes(old, new) == expected


@pytest.mark.parametrize("path", ["a.b.c", "a[0]", "list[5]", "list.b", "none"])
def test_path_that_leads_nowhere_does_not_differ(path):
    assert not any_differs([parse_path(path)], {"a": 1, "list": [1]}, {"a": "text", "list": [2]})


def test_change_deeper_than_calls_can_go_is_reported_as_one_subtree():
    def nested(value, depth):
        for _ in range(depth):
            value = [value]
        return value

    old, new = ({"spec": nested(leaf, 600)} for leaf in (1, 2))
    assert changes(old, new) == [("spec" + "[0]" * 99, nested(1, 501), nested(2, 501))]
    assert any_differs([("spec",)], old, new)
