/* The CUDA entry points that an exported host function calls. Only the launch does any work, and that in Python. */
#include <string.h>

enum { SUCCESS = 0, INVALID_VALUE = 1 };
enum { SHARED_BYTES_PER_BLOCK = 8, SHARED_BYTES_OPT_IN = 97, KERNEL_STATIC_SHARED_BYTES = 1 };

int (*on_launch)(const void *config, const char *kernel, void **parameters);

int _cudaLaunchKernelEx(const void *config, const char *kernel, void **parameters) {
    return on_launch(config, kernel, parameters);
}

/* A kernel's handle is its name. */
int _cudaLibraryGetKernel(const char **kernel, void *library, const char *name) {
    *kernel = strdup(name);
    return SUCCESS;
}

int _cudaDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == SHARED_BYTES_OPT_IN ? 227 * 1024 : 48 * 1024;
    return attribute == SHARED_BYTES_OPT_IN || attribute == SHARED_BYTES_PER_BLOCK ? SUCCESS : INVALID_VALUE;
}

int _cuKernelGetAttribute(int *value, int attribute, void *kernel, int device) {
    *value = 0;
    return attribute == KERNEL_STATIC_SHARED_BYTES ? SUCCESS : INVALID_VALUE;
}

int _cudaLibraryLoadData(void **library) { *library = library; return SUCCESS; }
int _cudaGetDevice(int *device) { *device = 0; return SUCCESS; }
int cudaGetDeviceCount(int *count) { *count = 1; return SUCCESS; }
int _cudaSetDevice(void) { return SUCCESS; }
int _cudaFuncSetAttribute(void) { return SUCCESS; }
int _cudaKernelSetAttributeForDevice(void) { return SUCCESS; }
int cudaLibraryUnload(void) { return SUCCESS; }
const char *cudaGetErrorName(void) { return "an emulated CUDA call failed"; }
const char *cudaGetErrorString(void) { return cudaGetErrorName(); }

void CuteDSLRT_TVMFFISetRaisedCudaError(void (*raise)(const char *, const char **, int), int code) {
    const char *message = cudaGetErrorName();
    raise("RuntimeError", &message, 1);
}
