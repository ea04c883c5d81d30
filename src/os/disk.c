#include "os/disk.h"

#include <ftw.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/numbers.h"

#define RESERVE_BYTES (128 * MIB) // two token files of the greatest size
#define RESERVE_FILES 256
#define OPEN_FOLDERS 8

static uint64_t counted;

uint64_t disk_room_for_cache(const char *folder)
{
    struct statvfs disk;
    if (statvfs(folder, &disk) != 0 || (disk.f_files && disk.f_favail < RESERVE_FILES))
        return 0;
    uint64_t reserve = min_u64(RESERVE_BYTES, disk.f_blocks * disk.f_frsize / 2);
    return disk.f_blocks ? sub_sat(disk.f_bavail * disk.f_frsize, reserve) : UINT64_MAX;
}

static int count_file(const char *path, const struct stat *facts, int kind, struct FTW *place)
{
    (void)path, (void)place;
    counted += kind == FTW_F ? round_up((uint64_t)facts->st_size, PAGE_BYTES) : 0;
    return 0;
}

uint64_t disk_usage_of(const char *folder)
{
    counted = 0;
    nftw(folder, count_file, OPEN_FOLDERS, FTW_PHYS | FTW_MOUNT);
    return counted;
}

static int remove_file(const char *path, const struct stat *facts, int kind, struct FTW *place)
{
    (void)facts, (void)place;
    if (kind == FTW_F)
        unlink(path);
    return 0;
}

void disk_empty(const char *folder)
{
    nftw(folder, remove_file, OPEN_FOLDERS, FTW_PHYS);
}
