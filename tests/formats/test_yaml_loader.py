import pytest

from ircli.support.documents.yaml import load_yaml
from ircli.support.errors import InputError


def test_scalars_are_those_of_yaml_1_2():
    text = (
        "[y, n, on, no, 1e-5, 010, 0x1f, 0o17, 1_000, 12:30, 2024-01-02, 1f1b, -.inf, .nan, ~, True, '1', !!str 2, 3.]"
    )
    wanted = "'y', 'n', 'on', 'no', 1e-05, 10, 31, 15, '1_000', '12:30', '2024-01-02', '1f1b', -inf, nan, None, True"
    assert repr(load_yaml(text, "f")) == f"[{wanted}, '1', '2', 3.0]"


def test_keys_and_entries_know_their_lines():
    loaded = load_yaml("# first\na: 1\nb:\n  - x\n\n  - {c: 2,\n     d: 3}", "f")
    assert [str(loaded.where(key)) for key in "ab"] == ["f:2", "f:3"]
    assert [place.line for _, place in loaded["b"].located()] == [4, 6]
    assert [loaded["b"][1].where(key).line for key in "cd"] == [6, 7]


def test_merged_keys_yield_to_own_keys_and_to_earlier_merges():
    text = "- &a {p: 1, q: 1}\n- &b {q: 2, r: 2, s: 2}\n- {s: 3, <<: [*a, *b], p: 3, '<<': 4}"
    assert load_yaml(text, "f")[2] == {"p": 3, "q": 1, "r": 2, "s": 3, "<<": 4}


def repeated(entry):
    return "\n".join(["- &a0 {k: 1}", *(f"- &a{n + 1} {entry.replace('$', f'*a{n}')}" for n in range(300))])


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("a: 1\nb: 2\na: 3", 3, "given twice"),
        ("a: 1\n---\nb: 2", 3, "second YAML document"),
        ("a: [1, 2\nb: 3", 2, "starts on line 1"),
        ("a:\n\tb: 1", 2, "spaces, not tabs"),
        ("shard:\n  *.weight: [tp]", 2, "quote text that starts with \\*"),
        ("a: &a [*a]", 1, "has no anchor"),
        ("a: !!python/object:os.system {}", 1, "is not read"),
        ("a: !!int x", 1, "cannot be read"),
        ("{[a]: 1}", 1, "a key must be"),
        ("<<: 3", 1, "must be a mapping"),
        ("a: 1\nb: \0", 2, "cannot hold the character"),
        pytest.param("[" * 100_000, 1, "nest(ed more than|ing depth)", id="brackets"),
        pytest.param(repeated("[$]"), 200, "nested more than", id="deep aliases"),
        pytest.param(repeated("[$, $, $, $]"), 10, "repeat too much", id="alias bomb"),
        pytest.param(repeated("{<<: [$, $, $, $]}"), 10, "repeat too much", id="merge bomb"),
    ],
)
def test_bad_yaml_is_located(text, line, message):
    with pytest.raises(InputError, match=message) as caught:
        load_yaml(text, "f")
    assert caught.value.location[:2] == ("f", line)
