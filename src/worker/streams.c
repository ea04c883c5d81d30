#include "worker/driver.h"

CUresult worker_cvCreateEvents(CUevent *events, unsigned count, unsigned flags)
{
    for (unsigned made = 0; events && made < count; made++) {
        CUresult result = driver->cuEventCreate(&events[made], flags);
        if (result) {
            while (made--)
                driver->cuEventDestroy_v2(events[made]);
            return result;
        }
    }
    return CUDA_SUCCESS;
}

CUresult serve_cuEventDestroy_v2(struct request *request)
{
    CUevent event = (CUevent)take_word(&request->in);
    return request_is_whole(request) ? driver->cuEventDestroy_v2(event) : CUDA_ERROR_INVALID_VALUE;
}
