// An allocator for PyTorch that keeps large tensors apart from small objects.
//
// In glibc's heap, autograd's small objects settle between tensors. They split the freed space into holes that are just
// too small for the next aligned tensor. Here there are only large blocks, so whatever is freed joins up again.

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <mutex>

namespace {

constexpr size_t SMALLEST_BLOCK = 1 << 17;
const size_t PAGE = sysconf(_SC_PAGESIZE), MEMORY = PAGE * sysconf(_SC_PHYS_PAGES);

struct Arena {
    std::mutex mutex;
    std::map<char *, size_t> gaps, blocks;  // The start and the size of each part that is free, and that is in use.
    size_t idle = 0;  // About how many bytes of the gaps are in memory.
    bool keeps = false;  // Otherwise it gives out no block, and the pages of each that returns go to the system.

    // The first gap that fits, or null.
    void *take(size_t size) {
        std::lock_guard lock(mutex);
        if (!keeps) return nullptr;
        for (auto [start, room] : gaps) {
            if (room < size) continue;
            gaps.erase(start);
            if (room > size) gaps[start + size] = room - size;
            blocks[start] = size;
            idle -= std::min(idle, size);
            return start;
        }
        return nullptr;
    }

    // Says whether the block was one of the arena's.
    bool give_back(char *start) {
        std::lock_guard lock(mutex);
        auto block = blocks.extract(start);
        if (!block) return false;
        idle += block.mapped();
        auto gap = gaps.insert(std::move(block)).position;
        join_to_next(gap);
        if (gap != gaps.begin()) join_to_next(std::prev(gap));
        if (!keeps || idle > MEMORY / 4) release();  // Up to here pages are kept, since faulting them in again is slow.
        return true;
    }

    void join_to_next(std::map<char *, size_t>::iterator gap) {
        if (auto next = gaps.extract(gap->first + gap->second)) gap->second += next.mapped();
    }

    void release() {
        for (auto [start, size] : gaps) madvise(start, size, MADV_DONTNEED);
        idle = 0;
    }
};

Arena &arena = *new Arena;  // It is never destroyed, since tensors may outlive this library's static objects.

void free_tensor(void *data) {
    if (!arena.give_back(static_cast<char *>(data))) c10::free_cpu(data);
}

struct Allocator : c10::Allocator {
    c10::DataPtr allocate(size_t size) override {
        void *data = SMALLEST_BLOCK <= size && size < MEMORY ? arena.take((size + PAGE - 1) / PAGE * PAGE) : nullptr;
        if (!data) data = c10::alloc_cpu(size);
        return {data, data, free_tensor, c10::Device(c10::DeviceType::CPU)};
    }
    c10::DeleterFnPtr raw_deleter() const override { return free_tensor; }
    void copy_data(void *to, const void *from, size_t size) const override { default_copy_data(to, from, size); }
};

}  // namespace

// Reserves addresses for all of the machine's memory, which costs nothing until they are used. Says whether it could.
extern "C" int install() {
    void *start = mmap(nullptr, MEMORY, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return false;
    madvise(start, MEMORY, MADV_HUGEPAGE);
    arena.gaps[static_cast<char *>(start)] = MEMORY;
    pthread_atfork([] { arena.mutex.lock(); }, [] { arena.mutex.unlock(); }, [] { arena.mutex.unlock(); });
    c10::SetCPUAllocator(new Allocator);
    return true;
}

extern "C" void release() {
    std::lock_guard lock(arena.mutex);
    arena.release();
}

extern "C" void keep(int keeps) {
    std::lock_guard lock(arena.mutex);
    arena.keeps = keeps;
}
