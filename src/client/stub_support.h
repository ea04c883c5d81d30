// Everything that the generated stubs and the `defer=` expressions of api/ use.
#pragma once
#include "client/allocations.h"
#include "client/codecs.h"
#include "client/copies.h"
#include "client/fences.h"
#include "client/kept.h"
#include "client/streams.h"
