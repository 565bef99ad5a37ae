"""Finds the commands and pipelines in a bash script. Pure. Where it cannot follow the text, it finds none."""

import re
from dataclasses import dataclass, field

_BLANK = re.compile(r"(?:[ \t]|\\\n)*(?:#[^\n]*)?")
_OPERATOR = re.compile(r";;&?|;&|&&|\|\||\|&|[|;()\n]|&(?!>)")
_REDIRECTION = re.compile(r"(\d*(?:<<<|<<-?|>>|[<>]&|<>|>\||[<>](?!\())|&>>?)[ \t]*")
_ARITHMETIC = re.compile(r"\(\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)\)")
_EXPANSION = r"\\.|`(?:\\.|[^`\\])*`|\$\{(?:[^{}]|\{[^{}]*\})*\}|\$" + _ARITHMETIC.pattern
_BARE = re.compile(_EXPANSION + r"|\$'(?:\\.|[^'\\])*'|'[^']*'|\$(?!\()|[^\s;&|()<>\"'`\\$]+", re.DOTALL)
_QUOTED = re.compile(_EXPANSION + r"|\$(?!\()|[^\"`\\$]+", re.DOTALL)
# An array's values, a function's empty brackets, or a pattern's alternatives.
_BRACKETS = re.compile(r"(?<=[=@+*?!])\([^()]*\)|[ \t]*\([ \t]*\)")
_GIVES_UP = re.compile(r"\s*(?:exit\b(?! 0)|false\b|[({][^)}]*\bexit [1-9])")
_NOTHING_FOLLOWS = re.compile(r"[\s;]*(?:[)}]|\Z)")
_OPENERS = {"{", "if", "case", "for", "select", "while", "until"}
_CLOSERS = {"}", "fi", "esac", "done"}
_PREFIXES = {"then", "else", "elif", "do", "!", "time"}


@dataclass
class Command:
    """`conditional`: the script may not need it. `optional`: the script also has a way on if it fails."""

    words: list[str] = field(default_factory=list)
    writes_file: bool = False
    conditional: bool = False
    optional: bool = False
    decides_an_if: bool = False


@dataclass
class Pipeline:
    start: int
    end: int = 0
    stages: list[Command] = field(default_factory=lambda: [Command()])


@dataclass
class _Level:
    """One compound command that is being read, and its current list of pipelines, joined by `&&` and `||`."""

    opener: str
    first: int
    pipeline: Pipeline | None = None
    second: int | None = None
    fallback: int | None = None
    recovers: bool = False
    in_branch: bool = False


class Script:
    """`commands` has those in command substitutions too; `pipelines` does not."""

    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0
        self._documents: list[str] = []
        self.commands: list[Command] = []
        self.pipelines: list[Pipeline] = []
        try:
            self._read([_Level("", 0)])
        except (ValueError, RecursionError):
            self.commands, self.pipelines = [], []

    def _take(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._text, self._at)
        self._at = found.end() if found else self._at
        return found[0] if found else ""

    def _read(self, levels: list[_Level]) -> None:
        """To the end of the text, or of the substitution that the last of `levels` stands for."""
        depth = len(levels)
        while len(levels) >= depth:
            self._take(_BLANK)
            start, level = self._at, levels[-1]
            if start == len(self._text):
                if len(levels) > 1:
                    raise ValueError
                self._operator(";", levels)
                return
            if word := self._take(_ARITHMETIC):
                self._stage(level, start).words.append(word)
            elif operator := self._take(_OPERATOR):
                self._operator(operator, levels)
            elif redirection := self._take(_REDIRECTION).strip():
                target = self._word(levels)
                if re.fullmatch(r"\d*<<-?", redirection):
                    self._documents.append(re.sub(r"""['"\\]""", "", target))
                self._stage(level, start).writes_file |= redirection in (">", ">>", ">|") and target != "/dev/null"
            else:
                self._add(self._word(levels), start, levels)

    def _stage(self, level: _Level, start: int) -> Command:
        """The command that the text just read belongs to."""
        level.pipeline = level.pipeline or Pipeline(start)
        level.pipeline.end = self._at
        return level.pipeline.stages[-1]

    def _add(self, word: str, start: int, levels: list[_Level]) -> None:
        level = levels[-1]
        words = level.pipeline.stages[-1].words if level.pipeline else []
        if word == "{" and words and (words[0] == "function" or words[-1].endswith("()")):
            words = []
        if words:
            self._stage(level, start).words.append(word)
        elif word in _OPENERS:
            self._open(word, start, levels)
            if word in ("for", "select", "case"):
                self._stage(levels[-1], self._at).words.append(word)
        elif word in _CLOSERS:
            self._close(levels)
        elif word in _PREFIXES:
            level.in_branch |= word == "then"
        else:
            if word == "[[":
                self._skip_test(levels)
            command = self._stage(level, start)
            command.words.append(word)
            command.conditional = any(each.opener == "case" or each.in_branch for each in levels)
            command.decides_an_if = any(each.opener == "if" and not each.in_branch for each in levels)
            self.commands.append(command)

    def _skip_test(self, levels: list[_Level]) -> None:
        while True:
            self._take(_BLANK)
            if not (self._take(_OPERATOR) or self._take(_REDIRECTION)) and self._word(levels) == "]]":
                return

    def _open(self, opener: str, start: int, levels: list[_Level]) -> None:
        self._stage(levels[-1], start).words.append(opener)
        levels.append(_Level(opener, len(self.commands)))

    def _close(self, levels: list[_Level]) -> None:
        self._end_list(levels, last=True)
        closed = levels.pop()
        if not levels:
            raise ValueError
        if closed.opener != "$(":
            self._stage(levels[-1], self._at)

    def _operator(self, operator: str, levels: list[_Level]) -> None:
        level = levels[-1]
        if operator == "\n":
            self._skip_documents()
        if operator == "(":
            self._open("(", self._at - 1, levels)
        elif operator == ")":
            if any(each.opener == "case" for each in levels):
                # It may be a pattern, such as `dog|cat)`.
                level.pipeline = None
            if level.opener != "case":
                self._close(levels)
        elif operator in ("|", "|&"):
            if not level.pipeline:
                raise ValueError
            level.pipeline.stages.append(Command())
        elif operator in ("&&", "||"):
            self._end_pipeline(levels)
            level.second = len(self.commands) if level.second is None else level.second
            if operator == "||":
                level.fallback = len(self.commands) if level.fallback is None else level.fallback
                level.recovers |= not _GIVES_UP.match(self._text, self._at)
        elif operator != "\n" or (level.pipeline and level.pipeline.stages[-1] != Command()):
            self._end_list(levels, last=bool(_NOTHING_FOLLOWS.match(self._text, self._at)))

    def _end_pipeline(self, levels: list[_Level]) -> None:
        pipeline, levels[-1].pipeline = levels[-1].pipeline, None
        if pipeline and all(level.opener != "$(" for level in levels):
            self.pipelines.append(pipeline)

    def _end_list(self, levels: list[_Level], *, last: bool) -> None:
        self._end_pipeline(levels)
        level = levels[-1]
        # `test -f x && tool` is a condition, unless its status is the script's or ends it.
        needed = level.first if level.recovers else level.fallback or (None if last else level.second)
        for command in self.commands[needed:] if needed is not None else ():
            command.conditional = True
            command.optional |= level.recovers
        level.first, level.second, level.fallback, level.recovers = len(self.commands), None, None, False

    def _skip_documents(self) -> None:
        while self._documents:
            end = re.compile(rf"^\t*{re.escape(self._documents.pop(0))}$\n?", re.MULTILINE).search(self._text, self._at)
            self._at = end.end() if end else len(self._text)

    def _word(self, levels: list[_Level]) -> str:
        start, quoted = self._at, False
        while True:
            if self._take(_QUOTED if quoted else _BARE) or (not quoted and self._at > start and self._take(_BRACKETS)):
                continue
            if self._text.startswith('"', self._at):
                quoted, self._at = not quoted, self._at + 1
            elif self._text.startswith(("$(", "<(", ">("), self._at):
                self._at += 2
                self._read([*levels, _Level("$(", len(self.commands))])
            elif quoted or self._at == start:
                raise ValueError
            else:
                return self._text[start : self._at]
