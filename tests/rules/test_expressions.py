import pytest

from tests.support.quantities import TRUE_IN_KUBERNETES
from watcher.rules.expressions import Condition, ExpressionError, Template, Variables

OBJECT = {"n": 2, "half": 0.5, "text": "a\nb\x1b[2J", "map": {"b": [1, None], "a": True}, "many": [0] * 200}


def holds(source):
    return Condition(source, has_old=True).holds(Variables(OBJECT))


def render(source, failures=None):
    return Template(source, has_old=False).render(
        Variables(OBJECT), (failures if failures is not None else []).append
    )


@pytest.mark.parametrize(
    "source",
    [
        *TRUE_IN_KUBERNETES,
        "quantity('9') < quantity('10') && quantity('-10') < quantity('-9')",
        "quantity('-3m').sign() == -1",
        "object.?missing.?deeper.orValue(1) < object.n",
        "object.half < object.n && oldObject == null",
        "'A-b'.lowerAscii().split('-') == ['a', 'b']",
    ],
)
def test_it_is_true(source):
    assert holds(source) is True


@pytest.mark.parametrize(
    ("source", "cure"),
    [
        ("object.missing", r"there is no field missing.*\.\?missing\.orValue"),
        ("object.missing > 1", "there is no field missing"),
        ("object.text", "not true or false"),
        ("oldObject.n == 1", "oldObject != null"),
        ("quantity(object.text).isInteger()", "is not a quantity"),
        ("quantity('1e999').isInteger()", "too large"),
        ("quantity('1m').asInteger() == 0", "asApproximateFloat"),
        ("object.many.all(a, object.many.all(b, true))", "limit of 10,000 loop steps"),
    ],
)
def test_a_failure_is_never_taken_for_true_and_names_its_cure(source, cure):
    with pytest.raises(ExpressionError, match=cure):
        holds(source)


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("${object.n} of ${object.half}, ${object.n > 1}", "2 of 0.5, true"),
        ("${object.map}", '{"a":true,"b":[1,null]}'),
        ("${ {'k': '}'}['k'] + \"{\" }", "}{"),
        ("$${object.n} costs $5 {}", "${object.n} costs $5 {}"),
        ("${quantity('1500m')} ${quantity('1Ki')} ${quantity('0')}", "1.5 1024 0"),
        ("${timestamp('2026-01-02T03:04:05Z')} ${duration('90s')}", "2026-01-02T03:04:05Z 90s"),
        ("first\n${object.text}", "first\na b [2J"),
    ],
)
def test_a_template_shows_values_as_people_read_them(source, text):
    assert render(source) == text


@pytest.mark.parametrize(
    "source",
    [
        "['ab']" + ".map(a, a + a + a + a)" * 8,
        "[1]" + ".map(a, [a, a, a, a])" * 8,
        "optional.of(object.text)" + ".optMap(a, a + a + a + a + a)" * 6 + ".value()",
        "'aaaa'" + ".replace('a', 'aaaaaaaaaa')" * 6,
        "'aaaa'" + ".split('').join('aaaaaaaaaa')" * 6,
        "[object.text]" + ".map(a, a.replace('', a))" * 2,
        "[object.text].all(a, " + "[a + a + a + a + a].all(a, " * 6 + "true" + ")" * 7,
    ],
)
def test_an_expression_that_multiplies_a_value_is_refused_before_it_runs(source):
    with pytest.raises(ExpressionError, match="limit of 10,000 times its size"):
        Condition(f"size([{source}]) > 0", has_old=False)


def test_long_ordinary_expressions_are_within_the_limit_on_growth():
    names = str([f"name-{number}" for number in range(200)])
    escaped = "object.text.replace('&', '&amp;').replace('<', '&lt;').replace('>', '&gt;')"
    assert holds(" || ".join(["object.many.exists(m, m == 1 || m + 1 == 2 || m == 0)"] * 20))
    assert holds(f"['a', 'b', 'c'].filter(n, !(n in {names})).map(n, n + '/' + n).join(', ') != ''")
    assert holds(f"{escaped} != '' && object.text.replace(object.text, object.text + '-') != ''")


def test_a_template_that_fails_in_part_still_gives_its_text():
    failures = []
    assert render("${object.missing} is ${object.n}", failures) == "[unknown] is 2"
    assert len(failures) == 1


def test_a_message_has_a_limit():
    assert len(render("${object.many}" * 10)) == 2000


@pytest.mark.parametrize("field", ["{{ object.n }}", "{{.object.n}}", "{object.n}"])
def test_a_field_in_another_template_language_is_refused_with_its_spelling_here(field):
    with pytest.raises(ExpressionError, match=r"Write \$\{object\.n\}"):
        render(f"there are {field}")
    assert render(f"${{'{field}'}}") == field


@pytest.mark.parametrize(
    ("source", "cure"),
    [
        ("object.n > 1 and object.n < 3", "`and` as &&"),
        ("not object.map.a", "`not` as !"),
        ("object.text = 'this or that'", "CEL's syntax"),
    ],
)
def test_pythons_operators_are_refused_with_their_spelling_in_cel(source, cure):
    with pytest.raises(ExpressionError, match=cure):
        holds(source)
