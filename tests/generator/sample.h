// A small API with one use of each thing that a description can say.
#include <stddef.h>

typedef enum {
    CUDA_SUCCESS,
    CUDA_ERROR_INVALID_VALUE
} CUresult;
typedef struct CUstream_st *CUstream;
typedef struct CUfunc_st *CUfunction;

typedef struct {
    int width;
    CUstream owner;
} Shape;

typedef struct {
    const Shape *shapes;
    size_t count;
} Scene;

typedef union {
    void *address;
    int number;
} Setting;

CUresult cuDescribe(Shape *shape, const char *name, Setting setting);
CUresult cuFill(void *start, const int pattern[], size_t count, CUstream stream);
CUresult cuFill_ptsz(void *start, const int pattern[], size_t count, CUstream stream);
CUresult cuList(CUstream *streams, size_t *count);
CUresult cuName(const char **name, const Shape **shapes, size_t *count, CUfunction function);
CUresult cuRead(void *bytes, unsigned size);
CUresult cuRead_v2(void *bytes, unsigned size);
CUresult cuDraw(const Scene *scene, Scene *drawn, int layers);
CUresult cuLaunch(CUfunction function, void **arguments);
CUresult cuVersion(int *version);
CUresult cuPaint(void);
CUresult cvPrivate(const Shape *shape);

typedef CUresult (*PFN_cuRead_v2000)(void *bytes, unsigned size);
typedef CUresult (*PFN_cuRead_v3020)(void *bytes, unsigned size);
typedef CUresult (*PFN_cuFill_v4000)(void *start, const int *pattern, size_t count,
                                     CUstream stream);
typedef PFN_cuFill_v4000 PFN_cuFill_v7000_ptsz;
