"""Writes the man pages and shell completions from the program's own help, so that they cannot fall behind.

Usage: manual.py PROGRAM FOLDER. The folder is laid out like /usr/share.
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import List, NamedTuple

SOURCES = Path(__file__).resolve().parents[1] / "docs/man"
QUOTA_NAMES = r"""gpuquota status --json 2>/dev/null | sed -n 's/^ *"name": "\([[:alnum:]._-]*\)",$/\1/p'"""
CHOICES = {"--compute-policy": "cap burst", "--sort": "memory fullness gpu refusals name"}
PATH_WORDS = ("FILE", "DIR", "LIBRARY", "PATH")


class Item(NamedTuple):
    """One row of a verb's help: "--memory SIZE", and what it means."""

    head: str
    lines: List[str]

    @property
    def flag(self) -> str:
        return re.split(r"[ =\[]", self.head)[0]

    @property
    def needs_value(self) -> bool:
        return self.head != self.flag and not re.fullmatch(r"[\w-]+ ?\[=?\w+\]", self.head)

    @property
    def takes_path(self) -> bool:
        return any(word in self.head for word in PATH_WORDS)


class Verb(NamedTuple):
    name: str
    usage: str
    summary: str
    items: List[Item]
    notes: List[str]

    @property
    def options(self) -> List[Item]:
        return [item for item in self.items if item.head.startswith("--")] + [Item("--help", ["show help"])]

    @property
    def operand(self) -> str:
        """What its other words are: a "command", a "quota", a "file", or ""."""
        usage = re.sub(r"--[\w-]+ [A-Z]+", "", self.usage)
        kinds = [("command", "COMMAND"), ("file", r"^\[?(LIBRARY|FILE)"), ("quota", r"\bNAME\b")]
        return next((kind for kind, pattern in kinds if re.search(pattern, usage)), "")


def ask(program: str, *words: str) -> str:
    return subprocess.check_output([program, *words], universal_newlines=True)


def read_verb(program: str, name: str) -> Verb:
    usage, summary, *paragraphs = ask(program, name, "--help").rstrip("\n").split("\n\n")
    items: List[Item] = []
    if paragraphs and paragraphs[0].startswith("  "):
        for line in paragraphs.pop(0).splitlines():
            if line.startswith("   "):
                items[-1].lines.append(line.strip())
            else:
                head, *meaning = re.split(r"  +", line.strip(), maxsplit=1)
                items.append(Item(head, meaning))
    return Verb(name, " ".join(usage.split()[3:]), summary, items, paragraphs)


def roff(text: str) -> str:
    escaped = text.replace("\\", r"\e").replace("-", r"\-").replace('"', r"\(dq")
    return re.sub(r"^[.']", r"\\&\g<0>", escaped, flags=re.M)


def verb_section(verb: Verb) -> str:
    lines = [f".SS {verb.name}", f".B gpuquota {verb.name}", roff(verb.usage), ".PP", roff(verb.summary)]
    for item in verb.items:
        lines += [".TP", f'.B "{roff(item.head)}"', "\n.br\n".join(map(roff, item.lines))]
    for note in verb.notes:
        lines += [".PP", ".nf", roff(note), ".fi"] if "\n " in "\n" + note else [".PP", roff(note)]
    return "\n".join(filter(None, lines))


def bash_case(verb: Verb) -> str:
    def flags(items: List[Item]) -> str:
        return shlex.quote(" " + " ".join(item.flag for item in items) + " ")

    valued = [item for item in verb.options if item.needs_value]
    return (f"    {verb.name}) flags={flags(verb.options)} valued={flags(valued)} "
            f"paths={flags([item for item in valued if item.takes_path])} operand={verb.operand} ;;")


def bash(verbs: List[Verb]) -> str:
    cases = "\n".join(map(bash_case, verbs))
    choices = "\n".join(f"        {flag}) words='{words}' ;;" for flag, words in CHOICES.items())
    return f"""_gpuquota() {{
    local flags valued paths operand words i
    local current=${{COMP_WORDS[COMP_CWORD]}} previous=${{COMP_WORDS[COMP_CWORD - 1]}}
    case ${{COMP_WORDS[1]}} in
{cases}
    esac
    for ((i = 2; i < COMP_CWORD; i++)); do
        if [[ $operand == command && ${{COMP_WORDS[i]}} == -- ]]; then
            if declare -F _command_offset >/dev/null; then
                _command_offset $((i + 1))
            elif ((i + 1 == COMP_CWORD)); then
                mapfile -t COMPREPLY < <(compgen -c -- "$current")
            else
                compopt -o default
            fi
            return
        fi
    done
    if ((COMP_CWORD == 1)); then
        words='{" ".join(verb.name for verb in verbs)} --help --version'
    elif [[ $paths == *" $previous "* ]]; then
        compopt -o default
    elif [[ $valued == *" $previous "* ]]; then
        case $previous in
{choices}
        esac
    elif [[ $current != -* && $operand == file ]]; then
        compopt -o default
    elif [[ $current != -* && $operand == quota ]]; then
        words=$({QUOTA_NAMES})
    else
        words=$flags
    fi
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$current")
}}
complete -F _gpuquota gpuquota
"""


def zsh_case(verb: Verb) -> str:
    specs = []
    for item in verb.options:
        meaning = re.sub(r"[][:\\]", r"\\\g<0>", "".join(item.lines[:1]))
        action = "_files" if item.takes_path else f"({CHOICES.get(item.flag, '')})"
        specs.append(f"*{item.flag}=[{meaning}]:value:{action}" if item.needs_value
                     else f"{item.flag}[{meaning}]")
    operands = {"command": "*::command:_normal", "file": "*:file:_files", "quota": "1:quota:_gpuquota_names"}
    specs += [operands[verb.operand]] if verb.operand else []
    return f"{verb.name}) _arguments -S " + " \\\n    ".join(map(shlex.quote, specs)) + " ;;"


def zsh(verbs: List[Verb]) -> str:
    described = "\n    ".join(shlex.quote(f"{verb.name}:{verb.summary}") for verb in verbs)
    cases = "\n".join(map(zsh_case, verbs))
    return f"""#compdef gpuquota
_gpuquota_names() {{
    compadd -- $({QUOTA_NAMES})
}}
local -a verbs=(
    {described})
if ((CURRENT == 2)); then
    _describe verb verbs
    return
fi
shift words
((CURRENT--))
case $words[1] in
{cases}
esac
"""


def fish_quote(text: str) -> str:
    return "'" + re.sub(r"['\\]", r"\\\g<0>", text) + "'"


def fish(verbs: List[Verb]) -> str:
    lines = ["function __gpuquota_in", "    set -l words (commandline -opc)",
             '    test "$words[2]" = $argv[1]; and not contains -- -- $words', "end",
             "function __gpuquota_names", "    " + QUOTA_NAMES, "end",
             "function __gpuquota_command", "    set -l words (commandline -opc) (commandline -ct)",
             "    set -l dashes (contains -i -- -- $words[1..-2]); or return",
             "    set -e words[1..$dashes]", '    complete -C "$words"', "end",
             "complete -c gpuquota -f -a '(__gpuquota_command)'"]
    for verb in verbs:
        lines.append(f"complete -c gpuquota -n __fish_use_subcommand -a {verb.name} "
                     f"-d {fish_quote(verb.summary)}")
        start = f"complete -c gpuquota -n '__gpuquota_in {verb.name}'"
        for item in verb.options:
            value = "-rF" if item.takes_path else f"-xa '{CHOICES.get(item.flag, '')}'"
            lines.append(f"{start} -l {item.flag[2:]} {value if item.needs_value else ''} "
                         f"-d {fish_quote(''.join(item.lines[:1]))}")
        if verb.operand in ("quota", "file"):
            lines.append(start + (" -F" if verb.operand == "file" else " -a '(__gpuquota_names)'"))
    return "\n".join(lines) + "\n"


def main(program: str, folder: str) -> None:
    verbs = [read_verb(program, name) for name in re.findall(r"^  (\w+) ", ask(program, "--help"), re.M)]
    version = ask(program, "--version").strip()
    files = {"bash-completion/completions/gpuquota": bash(verbs),
             "zsh/site-functions/_gpuquota": zsh(verbs),
             "fish/vendor_completions.d/gpuquota.fish": fish(verbs)}
    for page in SOURCES.iterdir():
        text = page.read_text(encoding="utf-8").replace("@VERSION@", version)
        files[f"man/man{page.suffix[1:]}/{page.name}"] = text.replace(
            "@VERBS@", "\n".join(map(verb_section, verbs)))
    for name, text in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(sys.argv[1], sys.argv[2])
