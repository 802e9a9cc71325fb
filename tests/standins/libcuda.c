// A stand-in CUDA driver, for the calls that the engine makes. Device memory is host memory that faults
// wherever a GPU would. It refuses what cuda.h forbids, and fails the calls that a test names.
#define _GNU_SOURCE
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define GRANULARITY (2u << 20)
#define MOST 1024
#define DEVICES 2

typedef struct { CUdeviceptr at; size_t size; } Range;
// Memory lives until its handle is released and its mapping, if any, is gone.
typedef struct { Range range; int device, held; } Allocation;

static Range reserved[MOST], pinned[MOST];
static Allocation allocations[MOST];
static int initialized;
static __thread CUcontext current;
static struct { char name[64]; int skip; CUresult result; } fault;

// What tests read and set. `standin_busy` means that work was launched and not yet waited for.
size_t standin_used, standin_capacity = (size_t)1 << 34, standin_reserved, standin_pinned;
size_t standin_pinnable = (size_t)-1;
size_t standin_busy, standin_refusals, standin_has_vmm = 1, standin_capability = 90;
// A kernel's fault is `pending` until something waits for the GPU. From then on it is `sticky`: as cuda.h
// says, any further work returns the same error, and only another process can use CUDA again.
size_t standin_pending, standin_sticky;

__attribute__((constructor)) static void read_environment(void) {
  if (getenv("STANDIN_CAPABILITY")) standin_capability = atoi(getenv("STANDIN_CAPABILITY"));
}

void standin_fail(const char *name, int skip, int result) {
  snprintf(fault.name, sizeof fault.name, "%s", name);
  fault.skip = skip;
  fault.result = result;
}

static int inside(Range *ranges, CUdeviceptr at, size_t size) {
  for (int i = 0; i < MOST; i++)
    if (ranges[i].size && ranges[i].at <= at && at + size <= ranges[i].at + ranges[i].size) return 1;
  return 0;
}

int standin_is_pinned(CUdeviceptr at, size_t size) { return inside(pinned, at, size); }

// The driver locks whole pages, so two pinned ranges may not share one.
static int shares_a_pinned_page(CUdeviceptr at, size_t size) {
  size_t page = getpagesize(), first = at / page, last = (at + size - 1) / page;
  for (Range *r = pinned; r < pinned + MOST; r++)
    if (r->size && r->at / page <= last && first <= (r->at + r->size - 1) / page) return 1;
  return 0;
}

// The driver pins pages for writing, and for the long term. Linux refuses that for a mapping that is read-only,
// or shared with a file on disk. For a private mapping of a file it would copy every page, which Hotseat
// must not let happen.
static int may_be_pinned(CUdeviceptr at) {
  FILE *maps = fopen("/proc/self/maps", "r");
  char line[4400], mode[5] = "";
  unsigned long long start, stop, inode = 0;
  while (fgets(line, sizeof line, maps))
    if (sscanf(line, "%llx-%llx %4s %*s %*s %llu", &start, &stop, mode, &inode) == 4 && at < stop) break;
  fclose(maps);
  return mode[1] == 'w' && (!inode || (mode[3] == 's' && strstr(line, " /memfd:")));
}

static Range *find(Range *ranges, CUdeviceptr at) {
  for (int i = 0; i < MOST; i++)
    if (ranges[i].at == at) return &ranges[i];
  return NULL;
}

static Allocation *mapped_in(CUdeviceptr at, size_t size) {
  for (Allocation *a = allocations; a < allocations + MOST; a++)
    if (a->range.at && a->range.at < at + size && at < a->range.at + a->range.size) return a;
  return NULL;
}

static void collect(Allocation *a) {
  if (a->held || a->range.at) return;
  standin_used -= a->range.size;
  a->range.size = 0;
}

#define REQUIRE_OR(rule, error) \
  if (!(rule)) { \
    fprintf(stderr, "libcuda stand-in: %s needs %s\n", __func__, #rule); \
    standin_refusals++; \
    return error; \
  }
#define REQUIRE(rule) REQUIRE_OR(rule, CUDA_ERROR_INVALID_VALUE)
#define ENTER \
  REQUIRE_OR(initialized, CUDA_ERROR_NOT_INITIALIZED) \
  if (standin_sticky) return standin_sticky; \
  if (!strcmp(fault.name, __func__) && fault.skip-- == 0) return fault.result;
#define IN_CONTEXT ENTER REQUIRE_OR(current, CUDA_ERROR_INVALID_CONTEXT)
#define ON_DEVICE(location) \
  ((location).type == CU_MEM_LOCATION_TYPE_DEVICE && (location).id >= 0 && (location).id < DEVICES)
#define IS_HANDLE(handle) ((handle) >= 1 && (handle) <= MOST && allocations[(handle) - 1].held)

// These two are renamed by cuda.h, and asked for under their plain names.
#undef cuMemHostRegister
#undef cuGetProcAddress

CUresult cuInit(unsigned flags) {
  REQUIRE(flags == 0)
  initialized = 1;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  ENTER REQUIRE_OR(ordinal >= 0 && ordinal < DEVICES, CUDA_ERROR_INVALID_DEVICE)
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
  ENTER
  *count = DEVICES;
  return CUDA_SUCCESS;
}

// The UUIDs of cuda_runtime.py.
static CUresult device_uuid(CUuuid *uuid, CUdevice device) {
  ENTER
  memcpy(uuid->bytes, "\0\0\0\0\x11\x11\x22\x22\x33\x33\x44\x44\x44\x44\x44\x44", 16);
  memset(uuid->bytes, device ? 0xb1 : 0x0a, 4);
  return CUDA_SUCCESS;
}

static CUresult total_memory(size_t *size, CUdevice device) {
  ENTER
  *size = standin_capacity;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  ENTER
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = standin_capability / 10;
  else if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) *value = standin_capability % 10;
  // No machine has this PCI domain, so sysfs knows nothing of these GPUs.
  else if (attribute == CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID) *value = 0xfeed;
  else if (attribute == CU_DEVICE_ATTRIBUTE_PCI_BUS_ID) *value = 0x3a + device;
  else if (attribute == CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID) *value = 0;
  else {
    REQUIRE(attribute == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)
    *value = standin_has_vmm;
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  ENTER
  *context = (CUcontext)(size_t)(device + 1);
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  ENTER
  current = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) {
  IN_CONTEXT
  standin_busy = 0;
  return standin_sticky = standin_pending;
}

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
  ENTER REQUIRE(properties->type == CU_MEM_ALLOCATION_TYPE_PINNED && ON_DEVICE(properties->location))
  *granularity = GRANULARITY;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *at, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
  ENTER REQUIRE(size && size % GRANULARITY == 0 && !(alignment & (alignment - 1)) && flags == 0)
  void *start = mmap(NULL, size + GRANULARITY, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  *at = ((CUdeviceptr)start + GRANULARITY - 1) / GRANULARITY * GRANULARITY;
  *find(reserved, 0) = (Range){*at, size};
  standin_reserved += size;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr at, size_t size) {
  Range *range = find(reserved, at);
  ENTER REQUIRE(range && range->size == size && !mapped_in(at, size))
  *range = (Range){0, 0};
  standin_reserved -= size;
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *properties,
                     unsigned long long flags) {
  ENTER REQUIRE(size && size % GRANULARITY == 0 && flags == 0)
  REQUIRE(properties->type == CU_MEM_ALLOCATION_TYPE_PINNED && ON_DEVICE(properties->location))
  // Not a rule of the driver's, but of Hotseat's: a worker keeps to its own GPU.
  REQUIRE((size_t)current == (size_t)properties->location.id + 1)
  for (int i = 0; i < MOST && standin_used + size <= standin_capacity; i++) {
    if (allocations[i].range.size) continue;
    allocations[i] = (Allocation){{0, size}, properties->location.id, 1};
    standin_used += size;
    *handle = i + 1;
    return CUDA_SUCCESS;
  }
  return CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  ENTER REQUIRE(IS_HANDLE(handle))
  allocations[handle - 1].held = 0;
  collect(&allocations[handle - 1]);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr at, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
  ENTER REQUIRE(IS_HANDLE(handle) && offset == 0 && flags == 0)
  Allocation *a = &allocations[handle - 1];
  REQUIRE(at % GRANULARITY == 0 && size == a->range.size && !a->range.at)
  REQUIRE(inside(reserved, at, size) && !mapped_in(at, size))
  a->range.at = at;
  // Fresh memory is NaN in every float type, and out of reach until access is set.
  mprotect((void *)at, size, PROT_READ | PROT_WRITE);
  memset((void *)at, 0xff, size);
  mprotect((void *)at, size, PROT_NONE);
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr at, size_t size, const CUmemAccessDesc *access, size_t count) {
  Allocation *a = mapped_in(at, size);
  ENTER REQUIRE(a && a->range.at == at && a->range.size == size)
  REQUIRE(count == 1 && ON_DEVICE(access->location) && access->location.id == a->device)
  mprotect((void *)at, size, access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE ? PROT_READ | PROT_WRITE : 0);
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr at, size_t size) {
  Allocation *a = mapped_in(at, size);
  ENTER REQUIRE(a && a->range.at == at && a->range.size == size)
  REQUIRE_OR(!standin_busy, CUDA_ERROR_ILLEGAL_ADDRESS)
  madvise((void *)at, size, MADV_DONTNEED);
  mprotect((void *)at, size, PROT_NONE);
  a->range.at = 0;
  collect(a);
  return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void *at, size_t size, unsigned flags) {
  IN_CONTEXT REQUIRE(at && size && may_be_pinned((CUdeviceptr)at))
  if (standin_pinned + size > standin_pinnable) return CUDA_ERROR_OUT_OF_MEMORY;
  REQUIRE_OR(!shares_a_pinned_page((CUdeviceptr)at, size), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)
  *find(pinned, 0) = (Range){(CUdeviceptr)at, size};
  standin_pinned += size;
  return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *at) {
  Range *range = find(pinned, (CUdeviceptr)at);
  IN_CONTEXT REQUIRE_OR(range, CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED)
  standin_pinned -= range->size;
  *range = (Range){0, 0};
  return CUDA_SUCCESS;
}

// From CUDA 13 on, this name with that version means the variant that takes a context.
static CUresult synchronize_context(CUcontext context) { return cuCtxSynchronize(); }

CUresult cuGetProcAddress_v2(const char *name, void **function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *status) {
#define OFFER(f) if (!strcmp(name, #f)) *function = (void *)f;
  *function = NULL;
  OFFER(cuInit) OFFER(cuDeviceGet) OFFER(cuDeviceGetAttribute) OFFER(cuDevicePrimaryCtxRetain)
  OFFER(cuCtxSetCurrent) OFFER(cuCtxSynchronize) OFFER(cuMemGetAllocationGranularity)
  OFFER(cuMemAddressReserve) OFFER(cuMemAddressFree) OFFER(cuMemCreate) OFFER(cuMemRelease) OFFER(cuMemMap)
  OFFER(cuMemSetAccess) OFFER(cuMemUnmap) OFFER(cuMemHostRegister) OFFER(cuMemHostUnregister)
  OFFER(cuDeviceGetCount)
  if (!strcmp(name, "cuDeviceGetUuid")) *function = (void *)device_uuid;
  if (!strcmp(name, "cuDeviceTotalMem")) *function = (void *)total_memory;
  if (version >= 13000 && !strcmp(name, "cuCtxSynchronize")) *function = (void *)synchronize_context;
  if (status) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}
