"""Finds what a command line runs, and the variables that a script reads. It executes nothing."""

import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from typing import Literal, NamedTuple

#: Each of these runs its first argument that is not an option.
_LAUNCHERS = re.compile(
    r"(?P<python>(python|pypy)[\d.]*|coverage)|(ba|da|k|z)?sh"
    r"|node(js)?|perl|php|ruby|lua|Rscript|[gm]?awk|deno|bun|uv|poetry|run|nice|stdbuf|xvfb-run"
    r"|\.|source|env|exec|command|nohup|time|timeout|xargs|if|then|elif|else|while|until|do|[!{]"
)
#: `$(dirname "$0")/` and `$ROOT/` at the start of a path.
_PATH_VARIABLE = re.compile(r"""(\$\(dirname [^)]*\)|\$\{[^}]*\}|\$\w+)"?(?=/)""")
_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|[^\s;&|()`"'])+|[;&|()`\n]""")
#: `getenv("NAME")`, `process.env.NAME`, `$ENV{NAME}`, `printenv NAME` and their like.
_API_READ = r"""(?<!set)(?<!put)(?i:env)\w{0,20}(?:[.:]+(?:get|fetch|var|key|include))?"""
_API_READ += r"""(?:(?<=printenv) |\??[.(\[{'"\\][ .(\[{'"\\]{0,3})"""
_API_PATTERN = re.compile(rf"""{_API_READ}(\w+)\b(?!['"\]}}]*\s*=[^=])""")
_SHELL_PATTERN = re.compile(r"\$[{(]?#?(\w+)|^(\w+) *\?=|\[ -v (\w+)", re.MULTILINE)
#: A command that prints every variable, into a pipe or a substitution.
_LISTING = re.compile(
    r"(?m)(?:^|[;&|({`'\"]|\b(?:if|then|do|while|sh -c) |! )[ \t]*"
    r"(?:(?:/usr/bin/)?(?:print)?env|set|export|declare|compgen)(?: +-\w+)* *(?:\|(?!\|)|[)`])"
    r"|/proc/(?:self|\$\$)/environ|\$\{!\w+[*@]"
)
#: The line removes the variables that it selects, or selects the others.
_EXCLUSION = re.compile(r"\bunset\b|grep(?: +-\w+)* +-\w*v")
_JAVASCRIPT_ENVIRONMENT = r"(?:process|Bun|import\.meta)\.env"
_COMMENT = re.compile(r"(?m)(^|[ \t])(#|//)[ \t].*|^[ \t]*(#|//).*")
#: A comment, a here-document, an escaped character, or a quoted string with what evaluates it.
_QUOTING = re.compile(
    r"""(?<!\S)#[^\n]*|<<-? *(?P<quote>['"\\]?)(?P<end>\w+).*?\n\t*(?P=end)$"""
    r"""|\\.|"(?:\\.|[^"\\])*"|(?:(?:\beval|\btrap|-[a-z]*c) +)?'[^']*[']""",
    re.DOTALL | re.MULTILINE,
)
_MAKE_RULE = re.compile(r"(?m)^([^\s:=#][^:=\n]*):(?![:]?=)(.*)\n((?:\t.*\n?)*)")


class CommandTarget(NamedTuple):
    """What a command runs: a file or program by name, a Python module, or inline code."""

    kind: Literal["file", "module", "python", "script", "make"]
    text: str


def find_targets(argv: Sequence[str]) -> Iterator[CommandTarget]:
    """Yield the targets of one command. Arguments that are only data are skipped."""
    is_python = False
    for index, word in enumerate(argv):
        following = argv[index + 1 : index + 2]
        name = word.rpartition("/")[2]
        if launcher := _LAUNCHERS.fullmatch(name):
            is_python = bool(launcher["python"]) or (is_python and name == "run")
        elif is_python and word.startswith("-m"):
            module = word[2:] or "".join(following)
            if module != "coverage":
                yield CommandTarget("module", module)
                return
        elif re.fullmatch(r"-[A-Za-z]*c|-e", word) and following and not _is_errexit(argv, index):
            yield CommandTarget("python" if is_python else "script", following[0])
            return
        elif name in ("make", "gmake"):
            yield CommandTarget("make", " ".join(argv[index + 1 :]))
            return
        elif not re.match(r"[-+]|\w+=|[\d.]+[smh]?$", word) and not _is_option_value(argv, index):
            yield CommandTarget("file", word)
            return


def split_commands(script: str) -> Iterator[list[str]]:
    """Yield the words of each simple command in the shell code `script`."""
    argv: list[str] = []
    text = _PATH_VARIABLE.sub(lambda match: '."' if match[0].endswith('"') else ".", script)
    for word in (*_WORD.findall(_COMMENT.sub("", text).replace("\\\n", " ")), "\n"):
        if word in tuple(";&|()`\n"):
            yield argv
            argv = []
        else:
            try:
                argv += shlex.split(word)[:1]
            except ValueError:
                argv.append(word)
            for substitution in re.findall(r"\$\(([^()]*)\)", word):
                yield from split_commands(substitution)


def find_variable_reads(
    text: str, names: Collection[str], *, is_script: bool = True
) -> Iterator[tuple[str, int]]:
    """Yield each of `names` that `text` reads before it assigns it, with the line number.

    Unless `is_script` is true, `$NAME` is not a read, because no shell expands it.
    """
    text = _COMMENT.sub("", text)
    reads = [
        *_iter_javascript_reads(text),
        *(_iter_listing_reads(text, names) if is_script else ()),
    ]
    for pattern in (_API_PATTERN, *([_SHELL_PATTERN] * is_script)):
        reads += ((match.start(), match[match.lastindex or 0]) for match in pattern.finditer(text))
    first_offsets = {name: offset for offset, name in sorted(reads, reverse=True) if name in names}
    for name, offset in first_offsets.items():
        assignment = rf"""(?<![\w$-]){name} *:?=[^\n;&]*?(?:[\n;&]|\s\w+ -c\b)"""
        removal = rf"(?:\b(?:unset|read|for|local)\b[\w -]*|-u) {name}\b"
        if not re.search(f"{assignment}|{removal}", text[:offset]):
            yield name, text.count("\n", 0, offset) + 1


def match_fragment(pattern: str, names: Collection[str], *, ignores_case: bool) -> set[str]:
    """Return the `names` that contain a word of `pattern`, such as `^APP_` or `.*_(KEY|TOKEN)`.

    The word must begin and end with a component of the name.
    """
    words = re.findall(r"(\^?)(?<![\\\w-])(\w{3,})([$=]?)", pattern)
    alternatives = (
        (start or "(?<![^_])" * (word[0] != "_"))
        + word
        + ("$" if end else "(?![^_])" * (word[-1] != "_"))
        for start, word, end in words
    )
    regex = re.compile("|".join(alternatives), re.IGNORECASE * ignores_case)
    return {name for name in names if words and regex.search(name)}


def _iter_listing_reads(script: str, names: Collection[str]) -> Iterator[tuple[int, str]]:
    """Yield the offset and name of each variable that `script` selects from a list of all."""
    for listing in _LISTING.finditer(script):
        start = script.rfind("\n", 0, listing.end()) + 1
        line = script[start:].partition("\n")[0]
        # What follows a successful match is another command.
        line = re.split(r"&&|\|\||; *then\b", line[listing.end() - start :])[0]
        line = script[start : listing.end()].rpartition("&&")[2] + line
        if not _EXCLUSION.search(line):
            patterns = re.sub(r"\$\w+|\$\{(?!!)\w+", "", line)
            matches = match_fragment(patterns, names, ignores_case=False)
            if caseless := re.search(r"grep(?: +-\w+)* +-\w*i\w* +(\S+)", patterns):
                matches |= match_fragment(caseless[1], names, ignores_case=True)
            yield from ((start, name) for name in matches)


def _iter_javascript_reads(source: str) -> Iterator[tuple[int, str]]:
    """Yield the offset and name of each read by destructuring, by `in` or through an alias."""
    if "process" not in source and ".env" not in source:
        return
    copy = rf"(?:\{{ *\.\.\.)?{_JAVASCRIPT_ENVIRONMENT}(?![\w.?\[])"
    aliases = re.findall(rf"\b(\w+) *= *{copy}", source)
    environment = rf"\b(?:{'|'.join([_JAVASCRIPT_ENVIRONMENT, 'env', *aliases])})"
    destructuring = rf"\{{([^{{}}]*)\}}(?:\s*=\s*{environment}(?![\w.?\[])|\s*\}}\s*=\s*process\b)"
    for match in re.finditer(destructuring, source):
        yield from ((match.start(), name) for name in re.findall(r"(?:^|,)\s*(\w+)", match[1]))
    access = rf"""['"](\w+)['"] in {environment}"""
    access += rf"""|{environment}(?:\??\.|\[['"])(\w+)\b(?!['"\]]*\s*=[^=])"""
    yield from ((match.start(), match[1] or match[2]) for match in re.finditer(access, source))


def mask_quoted_dollars(script: str) -> str:
    """Return `script` with a space in place of each `$` that quoting keeps from being expanded."""

    def mask_token(token: re.Match[str]) -> str:
        is_literal = token["quote"] or token[0].startswith("'")
        return token[0].replace("$" if is_literal else "\\$", " ")

    return _QUOTING.sub(mask_token, script)


def select_recipes(makefile: str, goals: Sequence[str]) -> str:
    """Return `makefile` with blank lines in place of the rules that `goals` do not need."""
    rules = [rule for rule in _MAKE_RULE.finditer(makefile) if not rule[1].startswith(".")]
    pending = [goal for goal in goals if not re.match(r"-|\w+=", goal)]
    pending = pending or [rule[1].split()[0] for rule in rules[:1]]
    needed = set()
    while pending:
        if (goal := pending.pop()) not in needed:
            needed.add(goal)
            pending += (word for r in rules if goal in r[1].split() for word in r[2].split())

    def filter_rule(rule: re.Match[str]) -> str:
        is_needed = not needed.isdisjoint(rule[1].split())
        return re.sub(r"(?m)^\t[@-]+", "\t", rule[0]) if is_needed else "\n" * rule[0].count("\n")

    return _MAKE_RULE.sub(filter_rule, makefile)


def _is_errexit(argv: Sequence[str], index: int) -> bool:
    """Return True if `argv[index]` is a shell's `-e`.

    Unlike that of Perl, Ruby or Node, it takes no code as its argument.
    """
    return argv[index] == "-e" and any(word.endswith("sh") for word in argv[:index])


def _is_option_value(argv: Sequence[str], index: int) -> bool:
    return index > 0 and bool(re.fullmatch(r"-[WX]|-[eux]*o", argv[index - 1]))
