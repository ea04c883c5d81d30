// Arguments of the calls about memory and contexts that the client looks into.
#include "caller/makers.h"

#define ROOM_BYTES 16

CUctxCreateParams *make_context_parameters(void)
{
    CUctxCreateParams *parameters = NEW(CUctxCreateParams);
    size_t count = seed_count();
    *parameters = (CUctxCreateParams){
        count ? new_buffer("affinities", count * sizeof(CUexecAffinityParam)) : NULL, (int)count,
        NULL};
    return parameters;
}

CUpointer_attribute seed_pointer_attribute(void)
{
    CUpointer_attribute attribute = 1 + seed_below(CU_POINTER_ATTRIBUTE_IS_HW_DECOMPRESS_CAPABLE);
    return attribute == CU_POINTER_ATTRIBUTE_P2P_TOKENS ? CU_POINTER_ATTRIBUTE_CONTEXT : attribute;
}

CUpointer_attribute *make_pointer_attributes(unsigned count)
{
    CUpointer_attribute *attributes = new_buffer("attributes", count * sizeof *attributes);
    for (unsigned i = 0; i < count; i++)
        attributes[i] = seed_pointer_attribute();
    return attributes;
}

void **make_rooms(size_t count)
{
    void **rooms = new_buffer("rooms", count * sizeof *rooms);
    for (size_t i = 0; i < count; i++)
        rooms[i] = new_buffer("room", ROOM_BYTES);
    return rooms;
}

size_t *make_room_sizes(size_t count)
{
    size_t *sizes = new_buffer("sizes", count * sizeof *sizes);
    for (size_t i = 0; i < count; i++)
        sizes[i] = 1 + seed_below(ROOM_BYTES);
    return sizes;
}

size_t *make_first_uses(size_t count)
{
    size_t *first_uses = new_buffer("first uses", count * sizeof *first_uses);
    for (size_t i = 0; i < count; i++)
        first_uses[i] = count == 2 ? 2 * i : i;
    return first_uses;
}

CUmemAllocationProp *make_allocation_properties(void)
{
    CUmemAllocationProp *properties = NEW(CUmemAllocationProp);
    properties->type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties->requestedHandleTypes = DESCRIPTOR_HANDLE;
    properties->location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    return properties;
}

CUmemPoolProps *make_pool_properties(void)
{
    CUmemPoolProps *properties = NEW(CUmemPoolProps);
    properties->allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties->handleTypes = DESCRIPTOR_HANDLE;
    properties->location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    return properties;
}
