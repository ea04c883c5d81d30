// Global variables. Their kernel is here, since a variable is known only within its file.
#include "cases.h"

__device__ uint32_t device_total = 1000;
__constant__ uint32_t weights[4] = {1, 2, 3, 4};
__managed__ uint32_t managed_total = 50;

extern "C" __global__ void raise_totals(uint32_t index)
{
    device_total += weights[index % 4];
    managed_total += 1;
}

uint32_t *address_of_managed_total()
{
    return &managed_total;
}

static uint32_t total_after_raising_by(uint32_t index)
{
    uint32_t total;
    raise_totals<<<1, 1>>>(index);
    OK(cudaMemcpyFromSymbol(&total, device_total, sizeof total));
    return total;
}

CASE(variables_are_read_and_written_by_name)
{
    uint32_t heavy = 500, *address;
    EXPECT_EQ(total_after_raising_by(2), 1003);
    OK(cudaMemcpyToSymbol(weights, &heavy, sizeof heavy, 2 * sizeof heavy));
    EXPECT_EQ(total_after_raising_by(2), 1503);
    EXPECT_EQ(total_after_raising_by(3), 1507);
    OK(cudaGetSymbolAddress((void **)&address, device_total));
    EXPECT_EQ(read_word(address), 1507);
}

CASE(a_reset_restores_the_initial_values)
{
    for (int round = 0; round < 3; round++) {
        EXPECT_EQ(total_after_raising_by(0), 1001);
        OK(cudaDeviceReset());
    }
}

CASE(a_managed_variable_has_one_value_on_both_sides)
{
    EXPECT_EQ(managed_total, 50);
    for (uint32_t round = 1; round < 5; round++) {
        managed_total = round * 100;
        raise_totals<<<1, 1>>>(0);
        raise_totals<<<1, 1>>>(0);
        OK(cudaDeviceSynchronize());
        EXPECT_EQ(managed_total, round * 100 + 2);
    }
}

CASE(a_managed_variable_outlasts_an_attachment_to_its_context)
{
    CUcontext context, attached;
    OK(cuInit(0));
    OK(cuCtxCreate(&context, nullptr, 0, 0));
    EXPECT_EQ(managed_total, 50);
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
    OK(cuCtxAttach(&attached, 0));
    OK(cuCtxDetach(attached));
    managed_total = 7;
    raise_totals<<<1, 1>>>(0);
    OK(cudaDeviceSynchronize());
    EXPECT_EQ(managed_total, 8);
}
