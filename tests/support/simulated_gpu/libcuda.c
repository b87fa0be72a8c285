// The few driver calls that are made without pycuda. SIMULATED_GPUS says how many there are.
#include <stdlib.h>
#include <string.h>

int cuInit(int flags) { return atoi(getenv("SIMULATED_GPUS")) ? 0 : 100; }
int cuDeviceGetCount(int* count) { *count = atoi(getenv("SIMULATED_GPUS")); return 0; }
int cuDeviceGet(int* device, int index) { *device = index; return 0; }
int cuDeviceGetName(char* name, int length, int device) { strncpy(name, getenv("SIMULATED_GPU_NAME"), length); return 0; }
int cuDeviceGetUuid(char* uuid, int device) { memset(uuid, device, 16); return 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) { *value = attribute == 75 ? 9 : 0; return 0; }
int cuCtxGetStreamPriorityRange(int* lowest, int* highest) { *lowest = 0; *highest = -5; return 0; }
int cuStreamSetAttribute(void* stream, int attribute, const int* value) { return attribute != 8 || *value != -5; }

// pycuda/driver.py records and replays the graphs, through these callbacks. A graph's handle is a number.
void (*begin_capture)(void* stream);
size_t (*end_capture)(void* stream);
void (*launch_graph)(size_t graph, void* stream);

int cuStreamBeginCapture_v2(void* stream, int mode) { begin_capture(stream); return 0; }
int cuStreamEndCapture(void* stream, size_t* graph) { *graph = end_capture(stream); return 0; }
int cuGraphInstantiateWithFlags(size_t* executable, size_t graph, size_t flags) { *executable = graph; return 0; }
int cuGraphLaunch(size_t executable, void* stream) { launch_graph(executable, stream); return 0; }
int cuGraphDestroy(size_t graph) { return 0; }
int cuGraphExecDestroy(size_t executable) { return 0; }

// NVRTC looks for the driver's compile cache, and does without.
int cuGetExportTable(const void** table, const void* id) { *table = NULL; return 801; }
