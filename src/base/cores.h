#pragma once

// How many cores this process can keep busy, by its affinity and its cgroup's quota. At least 1.
unsigned usable_cores(void);
