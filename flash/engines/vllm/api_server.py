"""vLLM's OpenAI-compatible server, once it is known to hold the whole adapter."""

import argparse
import asyncio
import socket

from vllm.entrypoints.openai import api_server
from vllm.entrypoints.openai.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.utils.argparse_utils import FlexibleArgumentParser

from flash.engines.patches import count_whole_images
from flash.engines.vllm.prepare import prepare_vllm
from flash.errors import InputError, RunError, first_line


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = make_arg_parser(FlexibleArgumentParser())
    try:
        args: argparse.Namespace = parser.parse_args(words)
        validate_parsed_serve_args(args)
        api_server.validate_api_server_args(args)
    except (SystemExit, TypeError, KeyError, ValueError) as refusal:
        is_exit = isinstance(refusal, SystemExit)
        cause = (refusal.__context__ or "one is unknown") if is_exit else first_line(refusal)
        raise InputError(f"vLLM refused its arguments: {cause}. Check --vllm.") from None
    args.middleware = [f"{__package__}.given_prompts.GivenPrompts", *args.middleware]
    return args


def serve(words: list[str], listener: socket.socket, adapter: str, vocab_size: int) -> None:
    args = parse_arguments(words)
    args.host, args.port = listener.getsockname()[:2]
    prepare_vllm(args.model)
    if args.mm_processor_kwargs:
        count_whole_images()
    asyncio.run(_serve(args, listener, adapter, vocab_size))


async def _serve(
    args: argparse.Namespace, listener: socket.socket, adapter: str, vocab_size: int
) -> None:
    async with api_server.build_async_engine_client(args) as engine:
        await engine.collective_rpc("monkey_patch_model", kwargs={"vocab_size": vocab_size})
        if unused := max(await engine.collective_rpc("replace_adapter", args=(adapter,))):
            raise RunError(
                f"vLLM has no place for the adapter's {unused[0]}, and would answer without it. "
                "Serve the result of 'flash export --merge', or set worker.backend=embedded."
            )
        address = f"http://{args.host}:{args.port}"
        shutdown = await api_server.build_and_serve(engine, address, listener, args)
    await shutdown
