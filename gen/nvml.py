"""Generates both ends of NVML's marshalling from nvml.h and api/nvml/."""

import sys
from pathlib import Path

from gen import description, marshal
from gen.command import parse_arguments
from gen.description import Api, Call, DescriptionError
from gen.header import Header, Prototype, preprocess
from gen.text import function, includes, write_source

ROOT = Path(__file__).resolve().parent.parent
OPTIONS = ("client", "worker", "as", "unsupported", "anytime")
DECLARATIONS = "nvml/private_calls.h"
SMI_TABLE_SLOTS = 320  # beyond the end of every table that has been seen


def prototype_of(call: Call) -> Prototype:
    if not call.prototype:
        raise call.error("no header declares it")
    return call.prototype


def is_public(call: Call) -> bool:
    return call.name.startswith("nvml")


def declaration(call: Call, prefix: str) -> str:
    return prototype_of(call).signature(f"{prefix}_{call.name}") + ";"


def rpc_function(call: Call) -> str:
    anytime = "true" if "anytime" in call.options else "false"
    body = [
        "struct call call;",
        "message_init(&call.message);",
        *marshal.client_puts(call),
        f'nvmlReturn_t outcome = call_exchange(&call, {call.number}, "{call.name}", {anytime});',
        *marshal.client_takes(call),
        "return call_end(&call, outcome);",
    ]
    return function(prototype_of(call).signature(f"rpc_{call.name}"), body)


def entry_body(call: Call, api: Api) -> list[str]:
    arguments = prototype_of(call).arguments
    if key := call.options.get("unsupported"):
        outcome = "NVML_ERROR_NO_PERMISSION" if key == "setter" else "NVML_ERROR_NOT_SUPPORTED"
        return [
            "static atomic_flag said = ATOMIC_FLAG_INIT;",
            f'return call_refuse(&said, "{call.name}", "{api.reasons[key]}", {outcome});',
        ]
    if other := call.options.get("as"):
        if other not in api.calls:
            raise call.error(f"there is no `{other}`")
        return [f"return {other}({arguments});"]
    prefix = "client" if "client" in call.options else "rpc"
    return [f"return {prefix}_{call.name}({arguments});"]


def write_client(api: Api, output: Path) -> None:
    by_hand = [call for call in api.calls.values() if "client" in call.options]
    write_source(
        output / "client_calls.h",
        [
            *includes(DECLARATIONS),
            *(declaration(call, "rpc") for call in api.numbered),
            *(declaration(call, "client") for call in by_hand),
        ],
    )
    entries = [
        function(prototype_of(call).signature(call.name), entry_body(call, api))
        for call in api.calls.values()
        if is_public(call)
    ]
    write_source(
        output / "client_calls.c",
        [
            *includes("nvml/client_calls.h", "nvml/client/codecs.h"),
            '#pragma GCC diagnostic ignored "-Wunused-parameter"\n',
            *map(rpc_function, api.numbered),
            *entries,
        ],
    )


def write_unknown_slots(output: Path) -> None:
    """A function for each slot of nvidia-smi's table, so that a call to it can be named."""
    slots = range(1, SMI_TABLE_SLOTS)
    functions = [
        function(
            f"static nvmlReturn_t unknown_slot_{slot}(void *first, void *second, void *third)",
            [f"return refuse_slot({slot}, first, second, third);"],
        )
        for slot in slots
    ]
    write_source(
        output / "unknown_slots.h",
        [
            *functions,
            "static slot_function unknown_slots[] = {",
            *(f"    [{slot}] = (slot_function)unknown_slot_{slot}," for slot in slots),
            "};",
        ],
    )


def driver_function(call: Call) -> str:
    prototype = prototype_of(call)
    body = [
        f"static __typeof__({call.name}) *found;",
        "if (!found)",
        f'    found = (__typeof__(found))driver_symbol("{call.name}");',
        f"return found ? found({prototype.arguments}) : NVML_ERROR_FUNCTION_NOT_FOUND;",
    ]
    return function(prototype.signature(f"driver_{call.name}"), body)


def serve_function(call: Call) -> str:
    prefix = "worker" if "worker" in call.options else "driver"
    body = [
        *marshal.worker_takes(call),
        "if (!request_is_whole(request))",
        "    return NVML_ERROR_INVALID_ARGUMENT;",
        f"nvmlReturn_t outcome = {prefix}_{call.name}({prototype_of(call).arguments});",
        *marshal.worker_puts(call),
        "return outcome;",
    ]
    return function(f"static nvmlReturn_t serve_{call.name}(struct request *request)", body)


def write_worker(api: Api, output: Path) -> None:
    # The worker has no way to call what is refused.
    allowed = [c for c in api.calls.values() if is_public(c) and "unsupported" not in c.options]
    allowed = [call for call in allowed if prototype_of(call).returns == "nvmlReturn_t"]
    write_source(
        output / "worker_calls.h",
        [
            *includes(DECLARATIONS, "protocol/request.h"),
            *(declaration(call, "driver") for call in allowed),
            *(declaration(call, "worker") for call in api.numbered if "worker" in call.options),
            "\nnvmlReturn_t serve_call(uint32_t number, struct request *request);",
        ],
    )
    dispatch = [
        "switch (number) {",
        *(f"case {call.number}: return serve_{call.name}(request);" for call in api.numbered),
        "default: return NVML_ERROR_FUNCTION_NOT_FOUND;",
        "}",
    ]
    write_source(
        output / "worker_calls.c",
        [
            *includes("nvml/worker_calls.h", "nvml/worker/codecs.h", "nvml/worker/driver.h"),
            *map(driver_function, allowed),
            *map(serve_function, api.numbered),
            function("nvmlReturn_t serve_call(uint32_t number, struct request *request)", dispatch),
        ],
    )


def main() -> None:
    args = parse_arguments(__doc__, "nvml.h")
    flags = [f"-I{args.include}", f"-I{ROOT / 'src'}"]
    header = Header(preprocess(args.compiler, f'#include "{DECLARATIONS}"\n', flags))
    try:
        api = description.load(ROOT.glob("api/nvml/*.api"), header.prototypes, OPTIONS)
        write_client(api, args.output)
        write_worker(api, args.output)
    except DescriptionError as error:
        sys.exit(str(error))
    write_unknown_slots(args.output)


if __name__ == "__main__":
    main()
