// The _ptsz and _ptds entry points. Each notes that a null stream means the thread's own, and goes
// on to the plain call with its arguments untouched. call_enter takes the note back.
.macro variant name, suffix
    .globl \name\suffix
    .type \name\suffix, @function
\name\suffix:
    movq next_call_is_per_thread@gottpoff(%rip), %r11
    movb $1, %fs:(%r11)
    jmp \name@PLT
.endm

.macro variants suffix, names:vararg
.irp each, \names
    variant \each, \suffix
.endr
.endm

.text
variants _ptds, cuMemcpy2DUnaligned_v2, cuMemcpy2D_v2, cuMemcpy3D_v2, cuMemcpyDtoD_v2
variants _ptds, cuMemcpyDtoH_v2, cuMemcpyHtoD_v2, cuMemcpyPeer, cuMemcpy, cuMemsetD16_v2
variants _ptds, cuMemsetD2D16_v2, cuMemsetD2D32_v2, cuMemsetD2D8_v2, cuMemsetD32_v2, cuMemsetD8_v2
variants _ptsz, cuEventRecordWithFlags, cuEventRecord, cuGraphInstantiateWithParams
variants _ptsz, cuGraphLaunch, cuGraphUpload, cuLaunchCooperativeKernel, cuLaunchHostFunc
variants _ptsz, cuLaunchKernelEx, cuLaunchKernel, cuMemAllocAsync, cuMemAllocFromPoolAsync
variants _ptsz, cuMemFreeAsync, cuMemPrefetchAsync_v2, cuMemcpy2DAsync_v2, cuMemcpy3DAsync_v2
variants _ptsz, cuMemcpyAsync, cuMemcpyDtoDAsync_v2, cuMemcpyDtoHAsync_v2, cuMemcpyHtoDAsync_v2
variants _ptsz, cuMemcpyPeerAsync, cuMemsetD16Async, cuMemsetD2D16Async, cuMemsetD2D32Async
variants _ptsz, cuMemsetD2D8Async, cuMemsetD32Async, cuMemsetD8Async, cuStreamAddCallback
variants _ptsz, cuStreamAttachMemAsync, cuStreamBatchMemOp_v2, cuStreamBeginCapture_v2
variants _ptsz, cuStreamEndCapture, cuStreamGetCaptureInfo_v2, cuStreamGetCaptureInfo_v3
variants _ptsz, cuStreamGetCtx, cuStreamGetCtx_v2, cuStreamGetDevice, cuStreamGetFlags
variants _ptsz, cuStreamGetId, cuStreamGetPriority, cuStreamIsCapturing, cuStreamQuery
variants _ptsz, cuStreamSynchronize, cuStreamWaitEvent, cuStreamWaitValue32_v2
variants _ptsz, cuStreamWaitValue64_v2, cuStreamWriteValue32_v2, cuStreamWriteValue64_v2

.section .note.GNU-stack, "", @progbits
