"""The worker's table of driver functions and its dispatch."""

from pathlib import Path

from gen import marshal
from gen.cuda_api import PRIVATE_PREFIX, CudaApi, prototype_of
from gen.description import Call
from gen.symbols import legacy_twin
from gen.text import function, includes, write_source


def is_hand_written(call: Call) -> bool:
    return "worker" in call.options or call.name.startswith(PRIVATE_PREFIX)


def handler_signature(call: Call) -> str:
    return f"CUresult serve_{call.name}(struct request *request)"


def handler(call: Call) -> str:
    callee = f"worker_{call.name}" if is_hand_written(call) else f"driver->{call.name}"
    return function(
        f"static {handler_signature(call)}",
        [
            *marshal.worker_takes(call),
            "if (!request_is_whole(request))",
            "    return CUDA_ERROR_INVALID_VALUE;",
            f"const CUresult outcome = {callee}({prototype_of(call).arguments});",
            *marshal.worker_puts(call),
            "return outcome;",
        ],
    )


def write(cuda: CudaApi, folder: Path) -> None:
    calls = cuda.api.numbered
    raw = [call for call in calls if "raw" in call.options]
    generated = [call for call in calls if "raw" not in call.options]
    declared = [s for s in cuda.symbols if s == legacy_twin(s) and cuda.api.calls[s].prototype]
    twins = {legacy_twin(s): f'"{s}"' for s in cuda.symbols if s != legacy_twin(s)}
    write_source(
        folder / "worker_calls.h",
        [
            *includes("protocol/call_traits.h", "protocol/private_calls.h", "protocol/request.h"),
            "struct driver {",
            *(f"    __typeof__({name}) *{name};" for name in declared),
            "};",
            f"#define DRIVER_FUNCTIONS {len(declared)}",
            "// For each member: its name, and that of its per-thread variant or null.",
            "extern const char *const driver_symbols[DRIVER_FUNCTIONS][2];",
            "typedef CUresult call_handler(struct request *request);",
            "extern call_handler *const handlers[CALL_LIMIT];",
            "// Puts the registry and the policies over the driver, once that is loaded.",
            "void layers_start(void);",
            *(handler_signature(call) + ";" for call in raw),
            *(
                prototype_of(call).signature(f"worker_{call.name}") + ";"
                for call in generated
                if is_hand_written(call)
            ),
        ],
    )
    write_source(
        folder / "worker_calls.c",
        [
            *includes("worker/api/codecs.h", "worker/core/driver.h"),
            *map(handler, generated),
            "const char *const driver_symbols[DRIVER_FUNCTIONS][2] = {",
            *(f'    {{"{name}", {twins.get(name, "NULL")}}},' for name in declared),
            "};",
            "call_handler *const handlers[CALL_LIMIT] = {",
            *(f"    [CALL_{call.name}] = serve_{call.name}," for call in calls),
            "};",
        ],
    )
