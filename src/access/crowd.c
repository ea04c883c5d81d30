#include "access/crowd.h"

size_t crowd_pick(const uint64_t *sources, size_t count)
{
    size_t pick = 0;
    size_t most = 0;
    for (size_t i = 0; i + most < count; i++) {
        size_t same = 0;
        for (size_t j = i; j < count; j++)
            same += sources[j] == sources[i];
        if (same > most) {
            most = same;
            pick = i;
        }
    }
    return pick;
}
