// The far gateway's thread that lets further connections join its session.
#pragma once
#include "access/stream.h"
#include "link/link.h"

struct doorman_orders {
    int door;
    struct link *link;
    uint8_t secret[SECRET_BYTES];
    bool uses_tls;
    void (*every_second)(void);
};

bool doorman_start(const struct doorman_orders *orders);

// After this it no longer touches the link.
void doorman_stop(void);

// Takes the preface and the connection that a manager left at the door. Returns the socket, or -1.
int door_take(int door, struct preface *preface);
