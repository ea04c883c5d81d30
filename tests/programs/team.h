// Threads that take turns at random to make one sequence of calls, and the record of the results.
#pragma once
#include <cuda.h>
#include <string.h>

#include <condition_variable>
#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "../random.h"

class Team
{
  public:
    std::string transcript;

    Team(CUcontext context, uint64_t seed) : dice{seed}
    {
        for (int id = 0; id < MEMBERS; id++)
            members.emplace_back([=] { serve(context, id); });
    }

    ~Team()
    {
        set_turn(DISMISSED);
        for (auto &member : members)
            member.join();
    }

    // Does the work on one of the members, and waits for it.
    CUresult call(const char *what, const std::function<CUresult()> &work)
    {
        int member = next_member == ANY_MEMBER ? (int)below(MEMBERS) : next_member;
        next_member = ANY_MEMBER;
        job = &work;
        set_turn(member);
        std::unique_lock<std::mutex> lock(mutex);
        turn_changed.wait(lock, [&] { return turn == DIRECTOR; });
        note(std::string(what, strcspn(what, "(")) + " on " + std::to_string(member), result);
        return result;
    }

    void note(const std::string &what, uint64_t value)
    {
        transcript += what + " = " + std::to_string(value) + "\n";
    }

    uint64_t below(uint64_t limit)
    {
        return random_below(&dice, limit);
    }

    template <class Item, size_t COUNT> Item &any_of(Item (&items)[COUNT])
    {
        return items[below(COUNT)];
    }

  protected:
    static constexpr int ANY_MEMBER = -1;
    struct random dice;
    int next_member = ANY_MEMBER; // for one call

  private:
    static constexpr int MEMBERS = 3, DIRECTOR = -1, DISMISSED = -2;
    std::vector<std::thread> members;
    std::mutex mutex;
    std::condition_variable turn_changed;
    int turn = DIRECTOR;
    const std::function<CUresult()> *job = nullptr;
    CUresult result = CUDA_SUCCESS;

    void set_turn(int next)
    {
        std::lock_guard<std::mutex> lock(mutex);
        turn = next;
        turn_changed.notify_all();
    }

    void serve(CUcontext context, int id)
    {
        cuCtxSetCurrent(context);
        for (;;) {
            std::unique_lock<std::mutex> lock(mutex);
            turn_changed.wait(lock, [&] { return turn == id || turn == DISMISSED; });
            if (turn == DISMISSED)
                return;
            lock.unlock();
            result = (*job)();
            set_turn(DIRECTOR);
        }
    }
};
