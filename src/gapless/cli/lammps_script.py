"""Steps through a LAMMPS input script, so that Python gets control between its commands.

LAMMPS runs all but those that choose the next command: `if`, `include`, `jump`, `label` and the skip after `next`.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_QUOTED = r'""".*?"""|"[^"]*"|' + r"'[^']*'"
_WORD = re.compile(rf"{_QUOTED}|\S+", re.DOTALL)
_BEFORE_COMMENT = re.compile(rf"(?:{_QUOTED}|[^#])*", re.DOTALL)
_BRANCH = "gapless_branch"  # a variable in which `if` leaves its choice
_DEEPEST = 16  # includes, as in LAMMPS


def read_commands(path: Path) -> list[str]:
    """Joins continued lines and those in triple quotes, and drops the comments."""
    commands, pending = [], ""
    for line in [*path.read_text("utf-8-sig", errors="replace").splitlines(), ""]:
        pending += line.rstrip()
        if pending.endswith("&"):
            pending = pending[:-1]
        elif pending.count('"""') % 2:
            pending += "\n"
        else:
            commands.append(_BEFORE_COMMENT.match(pending)[0].strip())  # type: ignore[index]
            pending = ""
    if pending:
        raise ValueError(f'{path} has a """ that is never closed.')
    return [command for command in commands if command]


def _unquoted(word: str) -> str:
    for quote in ('"""', '"', "'"):
        if len(word) >= 2 * len(quote) and word.startswith(quote) and word.endswith(quote):
            return word[len(quote) : -len(quote)]
    return word


class Script:
    """The caller runs each command that this gives, before it asks for the next."""

    def __init__(self, lmp: Any) -> None:
        self._lmp, self._skips_jump = lmp, False
        self._files: list[tuple[list[str], Iterator[str]]] = []  # each open one's commands, and those still to come

    def commands(self, path: Path) -> Iterator[tuple[list[str], str]]:
        """Each command's words, with the variables in the first replaced, and its text."""
        if len(self._files) == _DEEPEST:
            raise ValueError(f"{path} is included more than {_DEEPEST} deep. Does it include itself?")
        whole = read_commands(path)
        self._files.append((whole, iter(whole)))
        while (command := next(self._files[-1][1], None)) is not None:
            yield from self._steps(command)
        self._files.pop()

    def _steps(self, command: str) -> Iterator[tuple[list[str], str]]:
        words = _WORD.findall(command)
        if words and "$" in words[0]:
            words = _WORD.findall(self._lmp.expand(words[0])) + words[1:]
        name = words[0] if words else "label"
        if name == "if":
            for chosen in self._branch(words):
                yield from self._steps(chosen)
        elif name == "include":
            yield from self.commands(Path(self._arguments(words, 1)[0]))
        elif name == "jump":
            self._jump(*self._arguments(words, 2))
        elif name != "label":
            yield words, command
            if name == "next":  # LAMMPS deletes a variable whose values have run out
                self._skips_jump |= not self._lmp.has_id("variable", self._arguments(words, len(words))[0])

    def _arguments(self, words: list[str], most: int) -> list[str]:
        found = [_unquoted(word) for word in _WORD.findall(self._lmp.expand(" ".join(words)))][1:]
        if not 1 <= len(found) <= most:
            raise ValueError(f"`{' '.join(words)}` has the wrong number of arguments.")
        return found

    def _jump(self, file: str, label: str | None = None) -> None:
        if self._skips_jump:
            self._skips_jump = False
            return
        whole = self._files[-1][0] if file == "SELF" else read_commands(Path(file))
        start = 0
        if label is not None:
            labels = ((n, _WORD.findall(command)) for n, command in enumerate(whole))
            start = next((n for n, words in labels if words[0] == "label" and self._arguments(words, 1) == [label]), -1)
            if start < 0:
                raise ValueError(f"`jump {file} {label}` names a label that the file lacks.")
        self._files[-1] = whole, iter(whole[start:])

    def _branch(self, words: list[str]) -> list[str]:
        """LAMMPS judges the conditions of an `if` whose commands only note their own place."""
        rewritten, branches = [], list[list[str]]()
        for before, word in zip(["", *words], words, strict=False):
            is_condition = before == "elif" or not branches
            if word in ("then", "elif", "else") or is_condition:
                rewritten.append(word)
                if word in ("then", "else") or before == "elif":
                    rewritten.append(f'"variable {_BRANCH} string {len(branches)}"')
                    branches.append([])
            else:
                branches[-1].append(_unquoted(word))
        self._lmp.command(f"variable {_BRANCH} string {len(branches)}")
        self._lmp.command(" ".join(rewritten))
        return [*branches, []][int(self._lmp.extract_variable(_BRANCH))]
