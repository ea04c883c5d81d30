"""The client's stubs and exported entry points."""

from pathlib import Path

from gen import marshal
from gen.cuda_api import CudaApi, prototype_of
from gen.description import Call
from gen.symbols import legacy_twin
from gen.text import function, includes, write_source

# The parameters from which a call's order and its remembered reply are worked out.
SUBJECTS = {
    "CUstream": "stream",
    "CUevent": "event",
    "CUfunction": "function",
    "CUkernel": "function",
}
STUB_FILES = {
    "client_stubs.c": ["client/rpc/stub_support.h"],
    "client_cached_stubs.c": ["client/rpc/stub_support.h"],
    "client_codec_stubs.c": ["client/api/codecs.h", "client/rpc/stub_support.h"],
}


def is_hand_written(call: Call) -> bool:
    return bool({"client", "raw"} & call.options.keys()) and call.name.startswith("cu")


def body_name(call: Call) -> str:
    return f"{'client' if is_hand_written(call) else 'rpc'}_{call.name}"


def stub(call: Call) -> str:
    prototype = prototype_of(call)
    subjects = {SUBJECTS[p.type]: p.name for p in prototype.parameters if p.type in SUBJECTS}
    condition = call.options.get("defer")
    send = "call_recall" if "remember" in call.options else "call_send"
    return function(
        prototype.signature(f"rpc_{call.name}"),
        [
            "struct call call;",
            f"call_begin(&call, CALL_{call.name});",
            *marshal.client_puts(call),
            *(f"call.{field} = (void *){name};" for field, name in subjects.items()),
            *([f"call.may_defer = {condition};"] if condition else []),
            f"const CUresult outcome = {send}(&call);",
            *marshal.client_takes(call),
            "return call_end(&call, outcome);",
        ],
    )


def stub_file(call: Call) -> str:
    """Stubs are apart by what they depend on, so that no layer's file depends on a higher one."""
    if any(crossing.codec for crossing in call.crossings):
        return "client_codec_stubs.c"
    return "client_cached_stubs.c" if "remember" in call.options else "client_stubs.c"


def refusal(symbol: str, reason: str) -> str:
    body = [
        "static atomic_flag said = ATOMIC_FLAG_INIT;",
        f'return refuse_once(&said, "{symbol}", "{reason}");',
    ]
    return function(f"CUresult refuse_{symbol}(void)", body)


def per_thread_wrapper(symbol: str, call: Call) -> str:
    prototype = prototype_of(call)
    body = [
        "this_thread.per_thread_stream = true;",
        f"const CUresult result = {body_name(call)}({prototype.arguments});",
        "this_thread.per_thread_stream = false;",
        "return result;",
    ]
    return function(prototype.signature(f"per_thread_{symbol}"), body)


def write(cuda: CudaApi, folder: Path) -> None:
    sent = [call for call in cuda.api.numbered if "raw" not in call.options]
    written = [call for call in cuda.api.calls.values() if is_hand_written(call)]
    write_source(
        folder / "client_calls.h",
        [
            *includes("protocol/private_calls.h"),
            *(prototype_of(call).signature(f"rpc_{call.name}") + ";" for call in sent),
            *(prototype_of(call).signature(f"client_{call.name}") + ";" for call in written),
        ],
    )
    for name, support in STUB_FILES.items():
        stubs = [stub(call) for call in sent if stub_file(call) == name]
        write_source(folder / name, [*includes(*support), *stubs])
    code = includes("client/rpc/call.h")
    entries = includes("client/api/entry.inc")
    for number, symbol in enumerate(cuda.symbols):
        call = cuda.call_behind(symbol)
        target = body_name(call)
        if "unsupported" in call.options:
            target = f"refuse_{symbol}"
            code.append(refusal(symbol, cuda.api.reasons[call.options["unsupported"]]))
        elif symbol != legacy_twin(symbol):
            target = f"per_thread_{symbol}"
            code.append(per_thread_wrapper(symbol, call))
        entries.append(f"entry {number}, {symbol}, {target}")
    write_source(folder / "client_wrappers.c", code)
    write_source(folder / "client_entries.S", entries)
