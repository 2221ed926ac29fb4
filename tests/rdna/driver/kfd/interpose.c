// The functions of libc and libdrm through which ROCr reaches the driver, and ROCr's own wait.
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <hsa/amd_hsa_signal.h>
#include <hsa/hsa.h>
#include <libdrm/amdgpu.h>
#include <libdrm/amdgpu_drm.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "driver.h"

static const char RENDER_NODE[] = "/dev/dri/renderD";

// libdrm is told a card by its file alone, and ROCr passes it the one that it has just opened.
static u32 last_opened_card;

static bool starts_with(const char* text, const char* start) {
    return strncmp(text, start, strlen(start)) == 0;
}

// The driver's part of sysfs lies in a folder that ../cards.py has written.
static const char* in_sysfs(const char* path, char* buffer) {
    if (!starts_with(path, "/sys/devices/virtual/kfd/")) return path;
    snprintf(buffer, PATH_MAX, "%s%s", getenv("MOCK_DRIVER_ROOT"), path);
    return buffer;
}

EXPORT FILE* fopen(const char* path, const char* mode) {
    char buffer[PATH_MAX];
    typeof(fopen)* real = dlsym(RTLD_NEXT, "fopen");
    return real(in_sysfs(path, buffer), mode);
}

EXPORT DIR* opendir(const char* path) {
    char buffer[PATH_MAX];
    typeof(opendir)* real = dlsym(RTLD_NEXT, "opendir");
    return real(in_sysfs(path, buffer));
}

EXPORT int drmOpenRender(int minor) {
    last_opened_card = minor - FIRST_RENDER_MINOR;
    return open_device_file();
}

EXPORT int open(const char* path, int flags, ...) {
    if (strcmp(path, "/dev/kfd") == 0) return open_device_file();
    if (starts_with(path, RENDER_NODE)) return drmOpenRender(atoi(path + strlen(RENDER_NODE)));
    va_list rest;
    va_start(rest, flags);
    const int mode = va_arg(rest, int);
    va_end(rest);
    return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

EXPORT int amdgpu_device_initialize(int fd, u32* major, u32* minor, amdgpu_device_handle* device) {
    *major = 3;
    *minor = 59;
    *device = (amdgpu_device_handle)&mock_settings.cards[last_opened_card];
    return 0;
}

EXPORT int amdgpu_device_deinitialize(amdgpu_device_handle device) { return 0; }

EXPORT int amdgpu_device_get_fd(amdgpu_device_handle device) { return open_device_file(); }

EXPORT const char* amdgpu_get_marketing_name(amdgpu_device_handle device) { return "Mock Radeon"; }

EXPORT int amdgpu_query_gpu_info(amdgpu_device_handle device, struct amdgpu_gpu_info* info) {
    const Card* card = (const Card*)device;
    *info = (struct amdgpu_gpu_info){
        .family_id = card->family,
        .ids_flags = card->is_apu ? AMDGPU_IDS_FLAGS_FUSION : 0,
        .gpu_counter_freq = card->clock_khz,
    };
    return 0;
}

EXPORT int ioctl(int fd, unsigned long request, ...) {
    va_list rest;
    va_start(rest, request);
    void* args = va_arg(rest, void*);
    va_end(rest);
    if (!is_device_file(fd)) return syscall(SYS_ioctl, fd, request, args);
    errno = answer_ioctl(request, args);
    return errno ? -1 : 0;
}

// ROCr would spin until the card has finished, which takes a core from the thread that is the card.
EXPORT hsa_signal_value_t hsa_signal_wait_scacquire(hsa_signal_t signal,
                                                    hsa_signal_condition_t condition,
                                                    hsa_signal_value_t value, u64 timeout,
                                                    hsa_wait_state_t hint) {
    static _Atomic(typeof(hsa_signal_wait_scacquire)*) real;
    if (!real) real = dlsym(dlopen("libhsa-runtime64.so.1", RTLD_LAZY | RTLD_NOLOAD), __func__);
    if (condition == HSA_SIGNAL_CONDITION_LT && timeout == UINT64_MAX) {
        while (((amd_signal_t*)signal.handle)->value >= value) usleep(200);
    }
    return real(signal, condition, value, timeout, hint);
}
