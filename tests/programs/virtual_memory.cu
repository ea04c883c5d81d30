// Reserved addresses with physical memory mapped behind them.
#include <string>

#include "cases.h"

class Reservation
{
  public:
    size_t granule;
    CUdeviceptr start;

    explicit Reservation(size_t granules)
    {
        OK(cudaSetDevice(0));
        wanted.type = CU_MEM_ALLOCATION_TYPE_PINNED;
        wanted.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        wanted.location = {CU_MEM_LOCATION_TYPE_DEVICE, 0};
        OK(cuMemGetAllocationGranularity(&granule, &wanted, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
        OK(cuMemAddressReserve(&start, granules * granule, 0, 0, 0));
    }

    CUmemGenericAllocationHandle new_granule() const
    {
        CUmemGenericAllocationHandle handle;
        OK(cuMemCreate(&handle, granule, &wanted, 0));
        return handle;
    }

    // From then on only the mapping holds the memory.
    uint32_t *map(size_t index, CUmemGenericAllocationHandle handle) const
    {
        CUdeviceptr address = start + index * granule;
        CUmemAccessDesc access = {wanted.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
        OK(cuMemMap(address, granule, 0, handle, 0));
        OK(cuMemRelease(handle));
        OK(cuMemSetAccess(address, granule, &access, 1));
        return (uint32_t *)address;
    }

  private:
    CUmemAllocationProp wanted = {};
};

CASE(copies_span_the_mappings_of_a_reservation)
{
    Reservation range(1000);
    auto *bytes = (uint8_t *)range.map(0, range.new_granule());
    range.map(1, range.new_granule());
    Bytes sent = noise(range.granule, 1);
    uint8_t *across = bytes + range.granule / 2;
    OK(cudaMemcpyAsync(across, sent.data(), sent.size(), cudaMemcpyHostToDevice));
    OK(cudaMemsetAsync(bytes + range.granule - 2, 0, 4));
    memset(&sent[range.granule / 2 - 2], 0, 4);
    EXPECT(download(across, sent.size()) == sent);

    OK(cuMemUnmap(range.start + range.granule, range.granule));
    EXPECT_EQ(cudaMemsetAsync(bytes + range.granule, 0, 4), cudaErrorInvalidValue);
    EXPECT_EQ(read_word((uint32_t *)across), *(uint32_t *)sent.data());
    OK(cuMemUnmap(range.start, range.granule));
    OK(cuMemAddressFree(range.start, 1000 * range.granule));
}

CASE(an_exported_descriptor_leads_to_the_same_memory)
{
    const auto type = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    Reservation range(4);
    CUmemGenericAllocationHandle made[2] = {range.new_granule(), range.new_granule()}, imported;
    int files[2];
    for (int i : {0, 1})
        OK(cuMemExportToShareableHandle(&files[i], made[i], type, 0));
    for (uint32_t i : {1, 0}) {
        store_word<<<1, 1>>>(range.map(i, made[i]), 100 + i);
        OK(cuMemImportFromShareableHandle(&imported, (void *)(intptr_t)files[i], type));
        OK(close(files[i]));
        EXPECT_EQ(read_word(range.map(2 + i, imported)), 100 + i);
    }
}

ACTOR(import_the_inherited_descriptor)
{
    Reservation range(1);
    CUmemGenericAllocationHandle imported;
    CUresult result =
        cuMemImportFromShareableHandle(&imported, (void *)(intptr_t)atoi(getenv("FILE")),
                                       CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    EXPECT_EQ(result, getenv("IS_GONE") ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS);
    if (!result)
        fold_word<<<1, 1>>>(range.map(0, imported), 2);
    OK(cudaDeviceSynchronize());
}

// Over a network, a descriptor does not keep its memory alive.
ACTOR(pass_a_descriptor_to_a_child)
{
    auto run_child = [] {
        expect_success_of(in_child([] {
            execl("/proc/self/exe", "cases", "import_the_inherited_descriptor", (char *)nullptr);
            exit(1);
        }));
    };
    Reservation range(1);
    CUmemGenericAllocationHandle made = range.new_granule();
    int file;
    OK(cuMemExportToShareableHandle(&file, made, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
    setenv("FILE", std::to_string(dup(file)).c_str(), true);
    uint32_t *word = range.map(0, made);
    store_word<<<1, 1>>>(word, 1);
    OK(cudaDeviceSynchronize());
    run_child();
    EXPECT_EQ(read_word(word), folded(1, 2));
    OK(cuMemUnmap(range.start, range.granule));
    setenv("IS_GONE", "1", true);
    run_child();
}
