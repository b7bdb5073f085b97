// Stands in for the CUDA runtime under a launcher of the tests' tiny kernel, and keeps what it was asked to do.
#include <cuda.h>
#include <cuda_runtime_api.h>

long long current_device, next_status, loads, launches, device, stream, grid_x, grid_y, grid_z, threads, starts_early;
long long input, input_rows, input_stride, out, step;
double factor;

cudaError_t cudaGetDevice(int* index) { return *index = current_device, 0; }
cudaError_t cudaSetDevice(int index) { return current_device = index, 0; }
cudaError_t cudaGetLastError(void) { return next_status = 0; }
const char* cudaGetErrorString(cudaError_t status) { return "the fake's error"; }
cudaError_t cudaKernelSetAttributeForDevice(cudaKernel_t kernel, enum cudaFuncAttribute name, int value, int index) { return 0; }

cudaError_t cudaLibraryLoadData(cudaLibrary_t* library, const void* code, enum cudaJitOption* options, void** values,
                                unsigned count, enum cudaLibraryOption* more, void** more_values, unsigned more_count) {
  loads++;
  return __builtin_memcmp(code, "\177ELF", 4) ? cudaErrorInvalidKernelImage : 0;
}

cudaError_t cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t library, const char* name) {
  *kernel = (cudaKernel_t)name;
  return __builtin_strcmp(name, "scale") ? cudaErrorSymbolNotFound : 0;
}

static CUresult launch(const CUlaunchConfig* config, CUfunction kernel, void** parameters, void** extra) {
  if (next_status) return next_status;
  launches++;
  device = current_device, stream = (long long)config->hStream;
  grid_x = config->gridDimX, grid_y = config->gridDimY, grid_z = config->gridDimZ;
  threads = config->blockDimX, starts_early = config->numAttrs;
  input = *(long long*)parameters[0], input_rows = *(int*)parameters[1], input_stride = *(long long*)parameters[2];
  out = *(long long*)parameters[3], factor = *(float*)parameters[6], step = *(int*)parameters[7];
  return 0;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version, unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult* found) {
  *function = launch;
  return __builtin_strcmp(name, "cuLaunchKernelEx") ? cudaErrorSymbolNotFound : 0;
}
