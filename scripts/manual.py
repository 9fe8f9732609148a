"""Writes the man pages and shell completions from the options that the program declares.

Usage: manual.py PROGRAM FOLDER. The folder is laid out like /usr/share.
"""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import List, NamedTuple, Optional

SOURCES = Path(__file__).resolve().parents[1] / "docs/man"
QUOTA_NAMES = r"""gpuquota status --json 2>/dev/null | sed -n 's/^ *"name": "\([[:alnum:]._-]*\)",$/\1/p'"""


class Option(NamedTuple):
    name: str
    value: Optional[str]
    optional: bool
    help: str

    @property
    def flag(self) -> str:
        return "--" + self.name

    @property
    def needs_value(self) -> bool:
        return bool(self.value) and not self.optional

    @property
    def takes_path(self) -> bool:
        return self.value in ("FILE", "DIR")

    @property
    def choices(self) -> str:
        return self.value.replace("|", " ") if self.value and "|" in self.value else ""

    @property
    def synopsis(self) -> str:
        if not self.value:
            return self.flag
        return f"{self.flag}[={self.value}]" if self.optional else f"{self.flag} {self.value}"


class Command(NamedTuple):
    name: str
    summary: str
    operands: str  # none, quota, file, command or user
    usage: Optional[str]
    notes: List[str]  # lines
    options: List[Option]


HELP = Option("help", None, False, "print help")


def ask(program: str, *words: str) -> str:
    return subprocess.check_output([program, *words], universal_newlines=True)


def read_commands(program: str) -> List[Command]:
    described = json.loads(ask(program, "--describe"))
    for command in described:
        command["options"] = [Option(**option) for option in command["options"]] + [HELP]
    return [Command(**command) for command in described]


def roff(text: str) -> str:
    escaped = text.replace("\\", r"\e").replace("-", r"\-").replace('"', r"\(dq")
    return re.sub(r"^[.']", r"\\&\g<0>", escaped, flags=re.M)


def man_section(command: Command) -> str:
    lines = [f".SS {command.name}", f".B gpuquota {command.name}",
             roff(f"[OPTION...] {command.usage or ''}".strip()), ".PP", roff(command.summary)]
    for option in command.options:
        lines += [".TP", f'.B "{roff(option.synopsis)}"', roff(option.help)]
    for note in filter(None, "\n".join(command.notes).split("\n\n")):
        lines += [".PP", ".nf", roff(note), ".fi"] if note.startswith(" ") else [".PP", roff(note)]
    return "\n".join(lines)


def bash_case(command: Command) -> str:
    def flags(options: List[Option]) -> str:
        return shlex.quote(" " + " ".join(option.flag for option in options) + " ")

    valued = [option for option in command.options if option.needs_value]
    return (f"    {command.name}) flags={flags(command.options)} valued={flags(valued)} "
            f"paths={flags([option for option in valued if option.takes_path])} "
            f"operand={command.operands} ;;")


def bash(subcommands: List[Command]) -> str:
    cases = "\n".join(map(bash_case, subcommands))
    choices = "\n".join(sorted({f"        {option.flag}) words='{option.choices}' ;;"
                                for command in subcommands for option in command.options if option.choices}))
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
        words='{" ".join(command.name for command in subcommands)} --help --version'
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


def zsh_case(command: Command) -> str:
    specs = []
    for option in command.options:
        meaning = re.sub(r"[][:\\]", r"\\\g<0>", option.help)
        action = "_files" if option.takes_path else f"({option.choices})"
        specs.append(f"*{option.flag}=[{meaning}]:value:{action}" if option.needs_value
                     else f"{option.flag}[{meaning}]")
    operands = {"command": "*::command:_normal", "file": "*:file:_files", "quota": "1:quota:_gpuquota_names"}
    specs += [operands[command.operands]] if command.operands in operands else []
    return f"{command.name}) _arguments -S " + " \\\n    ".join(map(shlex.quote, specs)) + " ;;"


def zsh(subcommands: List[Command]) -> str:
    described = "\n    ".join(shlex.quote(f"{command.name}:{command.summary}") for command in subcommands)
    cases = "\n".join(map(zsh_case, subcommands))
    return f"""#compdef gpuquota
_gpuquota_names() {{
    compadd -- $({QUOTA_NAMES})
}}
local -a subcommands=(
    {described})
if ((CURRENT == 2)); then
    _describe command subcommands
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


def fish(subcommands: List[Command]) -> str:
    lines = ["function __gpuquota_in", "    set -l words (commandline -opc)",
             '    test "$words[2]" = $argv[1]; and not contains -- -- $words', "end",
             "function __gpuquota_names", "    " + QUOTA_NAMES, "end",
             "function __gpuquota_command", "    set -l words (commandline -opc) (commandline -ct)",
             "    set -l dashes (contains -i -- -- $words[1..-2]); or return",
             "    set -e words[1..$dashes]", '    complete -C "$words"', "end",
             "complete -c gpuquota -f -a '(__gpuquota_command)'"]
    for command in subcommands:
        lines.append(f"complete -c gpuquota -n __fish_use_subcommand -a {command.name} "
                     f"-d {fish_quote(command.summary)}")
        start = f"complete -c gpuquota -n '__gpuquota_in {command.name}'"
        for option in command.options:
            value = "-rF" if option.takes_path else f"-xa '{option.choices}'"
            lines.append(f"{start} -l {option.name} {value if option.needs_value else ''} "
                         f"-d {fish_quote(option.help)}")
        if command.operands in ("quota", "file"):
            lines.append(start + (" -F" if command.operands == "file" else " -a '(__gpuquota_names)'"))
    return "\n".join(lines) + "\n"


def main(program: str, folder: str) -> None:
    subcommands = read_commands(program)
    version = ask(program, "--version").strip()
    files = {"bash-completion/completions/gpuquota": bash(subcommands),
             "zsh/site-functions/_gpuquota": zsh(subcommands),
             "fish/vendor_completions.d/gpuquota.fish": fish(subcommands)}
    for page in SOURCES.iterdir():
        text = page.read_text(encoding="utf-8").replace("@VERSION@", version)
        files[f"man/man{page.suffix[1:]}/{page.name}"] = text.replace(
            "@COMMANDS@", "\n".join(map(man_section, subcommands)))
    for name, text in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(sys.argv[1], sys.argv[2])
