"""Ways to damage a file. Each takes bytes and a `random.Random`, and gives bytes."""

import copy
import io
import json
import re
import zipfile

TOKEN = re.compile(r'"(?:[^"\\\n]|\\.){0,60}"|-?\d+\.\d+(?:e[-+]?\d+)?|[A-Za-z_%][\w.]*|-?\d+|\s+|.', re.DOTALL)
NUMBER = re.compile(r"(?<![A-WYZa-wyz_%\d.])-?\d+(?:\.\d+)?(?:e[-+]?\d+)?")
SMALL = ["0", "0", "1", "1", "-1", "-1", "2", "3", "5", "-2", "-7", "64"]
LARGE = [str(n) for n in (10**8, 2**31, 10**12, 2**63 - 1, 2**63, -(2**63), 2**64 - 1, 10**30, 10**400)]
NUMBERS = [*SMALL, *SMALL, *LARGE, "0.5", "-0.0", "1e308", "1e999", "9" * 5000]
WORDS = [
    *("null", "None", "true", "[]", "{}", "[[]]", "[null]", "{a: 1}", "inf", "nan", ".inf", ".nan", "?", "*", "-"),
    *('""', '"a b"', '"8"', '"\\ud800"', "\n", "\\", "\0", "é", "²", "٣", "\u2028", "&a", "*a", "<<", "#", "[" * 2000),
    *("bool", "i32", "i64", "u8", "bf16", "f64", "open", "whole", "dp", "tp", "pp"),
]
VALUES = [None, True, False, 0, 1, -1, 0.5, float("inf"), float("nan"), "", "x", "\ud800", [], {}, [[]], [None], [0, 0]]


def on_text(change):
    def mutate(data, rng):
        return change(data.decode(errors="surrogateescape") or " ", rng).encode(errors="surrogateescape")

    return mutate


def _sort(token):
    return "name" if token[0].isalpha() else "number" if token[-1].isdigit() and token[0] != "%" else token[0]


@on_text
def by_token(text, rng):
    tokens = TOKEN.findall(text)
    at = rng.randrange(len(tokens))
    alike = [token for token in rng.choices(tokens, k=200) if _sort(token) == _sort(tokens[at])]
    others = rng.choice([alike or tokens, alike or tokens, tokens, WORDS, WORDS])
    tokens[at : at + rng.choice([0, 1, 1, 1, 1, 2, 3])] = rng.choices(others, k=rng.choice([0, 1, 1, 1]))
    return "".join(tokens)


@on_text
def by_word(text, rng):
    """Another word of the same file, or an odd one: the syntax mostly holds, so the checks behind it are reached."""
    words = list(re.finditer(r"[A-Za-z_%][\w.]*", text))
    if not words:
        return text
    old = rng.choice(words)
    alike = [word[0] for word in words if text[word.start() - 1] == text[old.start() - 1]]
    new = rng.choice(rng.choice([alike, alike, WORDS]))
    return text.replace(old[0], new) if rng.random() < 0.15 else text[: old.start()] + new + text[old.end() :]


@on_text
def by_line(text, rng):
    lines = text.split("\n")
    at, to = rng.randrange(len(lines)), rng.randrange(len(lines))
    line = lines.pop(at) if rng.random() < 0.7 else lines[at]
    lines[to:to] = [line] * rng.choice([0, 1, 1, 2])
    return "\n".join(lines)


@on_text
def by_number(text, rng):
    """One number, or all that equal it, so that shapes still agree."""
    found = list(NUMBER.finditer(text))
    if not found:
        return text
    old, new = rng.choice(found), rng.choice(NUMBERS)
    if rng.random() < 0.4:
        return NUMBER.sub(lambda each: new if each[0] == old[0] else each[0], text)
    return text[: old.start()] + new + text[old.end() :]


@on_text
def by_repeat(text, rng):
    """A very long line, on which a pattern that backtracks would stall."""
    tokens = TOKEN.findall(text)
    at = rng.randrange(len(tokens))
    span = "".join(tokens[at : at + rng.randint(1, 4)]).replace("\n", "")
    span = span if rng.random() < 0.7 else span[: rng.randint(1, 3)]
    return "".join([*tokens[:at], span * (60_000 // (len(span) + 1)), *tokens[at + rng.randint(0, 2) :]])


def by_byte(data, rng):
    at = rng.randrange(len(data) + 1)
    if rng.random() < 0.2:
        return data[:at]
    new = rng.choice([rng.randbytes(1), rng.randbytes(1), b"\0", b"\xff", b"\xff" * 4, b"\0" * 4, b"\x7f"])
    return data[:at] + new + data[at + rng.choice([0, len(new), len(new), len(new)]) :]


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


def by_structure(data, rng):
    """Removes, repeats, renames or replaces one entry of a JSON document."""
    try:
        document = json.loads(data)
        places = list(_places(document))
        parent, key = rng.choice(places)
    except (ValueError, IndexError, RecursionError):
        return data
    alike = [other[name] for other, name in places if name == key]
    donor, its_key = rng.choice(places)
    match rng.randrange(8):
        case 0:
            del parent[key]
        case 1 if isinstance(parent, list):
            parent.insert(key, parent[key])
        case 1:
            parent[str(its_key)] = parent.pop(key)
        case 2:
            parent[key] = copy.deepcopy(rng.choice([donor[its_key], [parent[key]]]))
        case 3 | 4:
            parent[key] = rng.choice(VALUES)
        case _:
            parent[key] = copy.deepcopy(rng.choice(alike))
    return json.dumps(document).encode()


def zipped(members, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, compression)
    return buffer.getvalue()


def unzipped(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def _in_archive(data, rng):
    if rng.random() < 0.1:
        return by_byte(zipped(unzipped(data), rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])), rng)
    members = unzipped(data)
    (name,) = rng.choices(list(members), [len(content) + 50 for content in members.values()])
    content = members.pop(name)
    if rng.random() < 0.98:
        members[name] = mutated(content, rng)
    return zipped(members)


def mutated(data, rng):
    if data.startswith(b"PK"):
        return _in_archive(data, rng)
    ways = [by_token, by_token, by_word, by_word, by_number, by_number, by_number, by_line, by_byte]
    if data.startswith(b'{"'):
        ways = [by_token, by_word, by_number, by_number, by_number, by_byte, *[by_structure] * 6]
    elif b"\0" in data:
        ways = [by_byte, by_byte, by_number, by_word]
    for _ in range(rng.choice([1, 1, 1, 1, 2, 2, 3])):
        data = rng.choice(ways)(data, rng)
    return by_repeat(data, rng) if rng.random() < 0.04 else data
