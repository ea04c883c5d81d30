"""Lists the names in CUPTI's headers, as macros that apply another to each."""

import re

from gen.command import parse_arguments
from gen.text import write_source

LISTS = {
    "EACH_CUPTI_FUNCTION": r"\bCUPTIAPI\s+(cupti\w+)\s*\(",
    "EACH_CUPTI_RESULT": r"\b(CUPTI_SUCCESS|CUPTI_ERROR_(?!FORCE_INT)\w+)\s*=\s*\d",
    "EACH_CUPTI_DRIVER_CALL": r"\bCUPTI_DRIVER_TRACE_CBID_(cu\w+)\s*=",
    "EACH_CUPTI_RUNTIME_CALL": r"\bCUPTI_RUNTIME_TRACE_CBID_(_*cuda\w+)\s*=",
}


def main() -> None:
    arguments = parse_arguments(__doc__, "cupti.h")
    headers = sorted(arguments.include.glob("cupti*.h"))
    text = "".join(header.read_text(errors="replace") for header in headers)
    code = re.sub(r"/\*.*?\*/|//[^\n]*", "", text, flags=re.DOTALL)
    lines = []
    for macro, pattern in LISTS.items():
        uses = (f"X({name})" for name in dict.fromkeys(re.findall(pattern, code)))
        lines.append(" \\\n    ".join([f"#define {macro}(X)", *uses]))
    write_source(arguments.output / "cupti_names.h", lines)


if __name__ == "__main__":
    main()
