"""The `tooljig` command."""

import argparse
import signal
import sys
from importlib.metadata import version

from server.config.flags import parse_options
from server.errors import StartError


def main() -> None:
    options, arguments = _parser().parse_known_args()
    try:
        # Imported here: they are slow, and not needed for --help.
        if options.command == "check":
            from server.commands.check import check

            sys.exit(check(_parser().parse_args().file))
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # as PID 1, the process would otherwise ignore it
        settings = parse_options(arguments)
        from server.commands.serve import serve

        serve(settings)
    except StartError as error:
        sys.exit(f"tooljig: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "tooljig", description="An OpenAI-compatible inference server whose tool calls are always valid."
    )
    parser.add_argument("--version", action="version", version=f"tooljig {version('tooljig')}")
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser("check", help="report how each tool in a file would be enforced")
    check.add_argument("file", help="OpenAI, Anthropic or MCP tools, a request, or a bare schema; - reads the input")
    commands.add_parser("serve", help="serve a model", add_help=False)
    return parser
