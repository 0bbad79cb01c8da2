"""Which flags a text advises, and which of those its command lacks."""

import re

from typer.main import get_command

from moecheck.cli import app

COMMANDS = get_command(app).commands
FLAGS = {name: {"--help", *(flag for p in command.params for flag in p.opts)} for name, command in COMMANDS.items()}
OWN_FLAGS = set().union(*FLAGS.values())
WITH_ITS_COMMAND = re.compile(rf"\bmoecheck ({'|'.join(COMMANDS)})\b([^`#\n]*)")
FOR_THE_SERVER = re.compile(r"(?<=--server-arg)[ =](?:'[^']*'|-\S+)")


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z_-]*", FOR_THE_SERVER.sub("", text)))


def missing(text, commands):
    """Pairs of a command and a flag that it lacks. A flag belongs to the command before it, or else to `commands`."""
    advised = {(name, flag) for name, rest in WITH_ITS_COMMAND.findall(text) for flag in flags_in(rest)}
    advised |= {(name, flag) for name in commands for flag in flags_in(WITH_ITS_COMMAND.sub("", text))}
    return {(name, flag) for name, flag in advised if flag not in FLAGS[name]}


def missing_in_output(arguments, output):
    """Output also repeats the user's own flags, and quotes other programs'."""
    unwrapped = output.replace("\\n", "\n")
    found = missing(unwrapped, FLAGS.keys() & arguments[:1])
    return {(name, flag) for name, flag in found if flag in OWN_FLAGS - flags_in(" ".join(arguments))}
