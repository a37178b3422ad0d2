"""The `tooljig` command."""

import argparse
import os
import sys
from importlib.metadata import version

from server.errors import StartError

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"


def main() -> None:
    options = _parser().parse_args()
    try:
        # Imported here: they are slow, and not needed for --help.
        if options.command == "check":
            from server.check import check

            sys.exit(check(options.file))
        from server.serve import serve

        serve(options)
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
    _add_serve_options(commands.add_parser("serve", help="serve a model"))
    return parser


def _add_serve_options(serve: argparse.ArgumentParser) -> None:
    add = serve.add_argument
    add("model", nargs="?", default=DEFAULT_MODEL, help="a hub name or a folder (default: %(default)s)")

    add = serve.add_argument_group("API").add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=_port, default=8000, help="0 takes a free one (default: %(default)s)")
    add(
        "--api-key",
        default=os.environ.get("TOOLJIG_API_KEY"),
        metavar="KEY",
        help="default: $TOOLJIG_API_KEY; without it, on an address other than loopback, one is made and printed",
    )
    add("--no-auth", action="store_true", help="serve anyone who can reach the address, without a key")
    add("--served-model-name", nargs="+", metavar="NAME", help="answer to these names only (default: to any name)")
    add("--eager-tool-arguments", action="store_true", help="stream arguments before the call is checked")

    add = serve.add_argument_group("engine").add_argument
    add("--device", default="auto", choices=["auto", "cpu", "cuda"], help="default: CUDA if there is one")
    add("--dtype", default="auto", choices=["auto", "bfloat16", "float16", "float32"], help="default: the model's")
    add("--max-model-len", type=_count, metavar="N", help="tokens of prompt and reply (default: the model's limit)")
    add("--max-num-seqs", type=_count, default=64, metavar="N", help="replies in progress (default: %(default)s)")
    add("--max-num-batched-tokens", type=_count, metavar="N", help="tokens in one step (default: by device)")
    add("--kv-cache-memory-bytes", type=_count, metavar="N", help="size of the KV pool (default: from free memory)")
    add(
        "--gpu-memory-utilization",
        type=_share,
        default=0.9,
        metavar="F",
        help="share of the GPU's memory for weights, steps and KV pool together (default: %(default)s)",
    )
    add("--no-drafts", action="store_true", help="do not guess tokens ahead")
    add("--no-prefix-cache", action="store_true", help="compute every prompt from its start")
    add("--grammar-engine", default="llguidance", choices=["llguidance", "outlines"], help="default: %(default)s")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _share(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0 and up to 1")
    return float(text)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)
