// What this kernel can enforce.
#pragma once

// The first versions of Landlock that have each of these.
enum {
    LANDLOCK_WITH_MOVES = 2,
    LANDLOCK_WITH_TRUNCATION = 3,
    LANDLOCK_WITH_TCP = 4,
    LANDLOCK_WITH_IOCTL = 5,
    LANDLOCK_WITH_SCOPES = 6,
};

// Zero if there is none.
int landlock_version(void);

// For the server to call once: logs what its workers' confinement will lack.
void sandbox_report(void);
