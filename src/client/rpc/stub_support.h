// Everything that the generated stubs and the `defer=` expressions of api/ use, but for codecs.
#pragma once
#include "client/rpc/returned.h"
#include "client/state/allocations.h"
#include "client/state/streams.h"
#include "protocol/shapes.h"
