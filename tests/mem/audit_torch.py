"""Compares the type cache with the driver on every allocation of a training run. Needs a GPU.

usage: audit_torch.py BUILD/tests/libmem-audit.so [--late]

With --late the hooks come after the first step. PYTORCH_CUDA_ALLOC_CONF picks the allocator.
"""

import ctypes
import sys

HOOKS = ["none", "bistro", "reloc", "culvert"]
HOST, PINNED, DEVICE = range(3)
STEPS = 8

audit = ctypes.CDLL(sys.argv[1])
audit.audit_type.argtypes = audit.audit_was_announced.argtypes = [ctypes.c_uint64]
audit.audit_was_announced.restype = ctypes.c_bool
late = "--late" in sys.argv
hooks = None if late else audit.audit_start()

import torch  # noqa: E402

model = torch.nn.Sequential(
    torch.nn.Conv1d(32, 32, 3, padding=1),
    torch.nn.TransformerEncoderLayer(512, 8, batch_first=True),
    torch.nn.Linear(512, 10),
).cuda()
optimiser = torch.optim.AdamW(model.parameters())
tensors_checked = 0


def check(tensor, expected):
    global tensors_checked
    first = tensor.data_ptr()
    for address in first, first + tensor.nbytes - 1:
        assert audit.audit_type(address) == expected, hex(address)
        assert late or expected == HOST or audit.audit_was_announced(address), hex(address)
    tensors_checked += 1


for step in range(STEPS):
    batch = torch.randn(16 + 24 * step, 32, 512)  # it grows, so each step allocates
    pinned = batch.pin_memory()
    output = model(pinned.cuda(non_blocking=True))
    output.square().mean().backward()
    optimiser.step()
    torch.cuda.synchronize()
    hooks = hooks or audit.audit_start()
    check(batch, HOST)
    check(pinned, PINNED)
    for tensor in [output, *model.parameters(), *(each.grad for each in model.parameters())]:
        check(tensor, DEVICE)
    audit.audit_all()
    optimiser.zero_grad()
    del output, tensor
    torch.cuda.empty_cache()
    torch.cuda.synchronize()
    audit.audit_all()

allocations, releases = (
    ctypes.c_size_t.in_dll(audit, name).value for name in ("audit_allocations", "audit_releases")
)
assert allocations and releases
print(f"{HOOKS[hooks]}: agreed on {allocations} allocations, {releases} releases, ", end="")
print(f"{tensors_checked} tensors")
