/* The part of NVIDIA's libnvidia-ml.so.1 that the launcher calls, for the real pynvml to load.

   The machine is the folder $TEST_NVML. Each card is a folder in it, named by its number, which holds:
     uuid, busy_percent
     total_mb     missing on a card that shares the host's memory
     pids/PID     the MB that this process holds, for as long as it lives
   If the machine has a file `stuck`, listing a card's processes never returns. */
#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { SUCCESS = 0, UNINITIALIZED = 1, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, MOST = 4096 };

struct process { unsigned pid; unsigned long long bytes; unsigned gpu_instance, compute_instance; };
struct memory { unsigned long long total, free, used; };
struct utilization { unsigned gpu, memory; };

int sessions; /* a test reads it in a rank, which must not have inherited one */

/* A handle is the card's number plus one, so that none is NULL. */
static const char *path_of(char *path, long handle, const char *name) {
    snprintf(path, MOST, "%s/%ld/%s", getenv("TEST_NVML"), handle - 1, name);
    return path;
}

static int scan(long handle, const char *name, const char *format, void *value) {
    char path[MOST];
    FILE *file = fopen(path_of(path, handle, name), "r");
    if (!file) return NOT_SUPPORTED;
    int found = fscanf(file, format, value);
    fclose(file);
    return found == 1 ? SUCCESS : NOT_SUPPORTED;
}

static unsigned list_processes(long handle, struct process *found) {
    char path[MOST], name[300];
    unsigned count = 0;
    DIR *folder = opendir(path_of(path, handle, "pids"));
    for (struct dirent *entry; (entry = readdir(folder));) {
        unsigned long long mb;
        int pid = atoi(entry->d_name);
        snprintf(name, sizeof name, "pids/%s", entry->d_name);
        if (pid && kill(pid, 0) == 0 && scan(handle, name, "%llu", &mb) == SUCCESS)
            found[count++] = (struct process){.pid = pid, .bytes = mb << 20};
    }
    closedir(folder);
    return count;
}

int nvmlInitWithFlags(unsigned flags) { __sync_add_and_fetch(&sessions, 1); return SUCCESS; }
int nvmlShutdown(void) { __sync_sub_and_fetch(&sessions, 1); return SUCCESS; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "580.65"); return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) { *handle = index + 1; return SUCCESS; }
int nvmlDeviceGetName(long handle, char *text, unsigned size) { snprintf(text, size, "Test Card"); return SUCCESS; }
int nvmlDeviceGetUUID(long handle, char *text, unsigned size) { return scan(handle, "uuid", "%60s", text); }
int nvmlDeviceGetMigMode(long handle, unsigned *current, unsigned *pending) { return NOT_SUPPORTED; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    char path[MOST];
    for (*count = 0; access(path_of(path, *count + 1, "uuid"), F_OK) == 0;) ++*count;
    return sessions ? SUCCESS : UNINITIALIZED;
}

int nvmlDeviceGetUtilizationRates(long handle, struct utilization *rates) {
    return scan(handle, "busy_percent", "%u", &rates->gpu);
}

int nvmlDeviceGetMemoryInfo(long handle, struct memory *memory) {
    struct process found[100];
    if (scan(handle, "total_mb", "%llu", &memory->total) != SUCCESS) return NOT_SUPPORTED;
    memory->total <<= 20;
    memory->used = 0;
    for (unsigned count = list_processes(handle, found); count--;) memory->used += found[count].bytes;
    memory->free = memory->total - memory->used;
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *count, struct process *processes) {
    char path[MOST];
    struct process found[100];
    while (access(path_of(path, handle, "../stuck"), F_OK) == 0) sleep(1);
    unsigned room = *count;
    if ((*count = list_processes(handle, found)) > room) return INSUFFICIENT_SIZE;
    for (unsigned index = 0; index < *count; index++) processes[index] = found[index];
    return SUCCESS;
}
