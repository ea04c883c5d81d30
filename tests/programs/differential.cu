// `differential SEED STEPS [MOVE...]` makes random driver calls from several threads, and prints
// their results and the hashes of the memory they leave. Every use of a buffer is ordered after the
// last one in a way that CUDA guarantees, so the output depends on the seed alone: it must be the
// same on a driver and through culvert. Two teams run at once, each with its own objects. Naming
// moves leaves the others out.
#include <algorithm>
#include <shared_mutex>

#include "graph_moves.h"

#define MOVE(name, is_alone)                                                                       \
    {                                                                                              \
#name, &Moves::name, is_alone                                                              \
    }

constexpr int TEAMS = 2;

// One team's device-wide wait would break the other's capture or wait for its gate, and only
// sometimes.
static std::shared_mutex device;

class Moves : public GraphMoves
{
  public:
    using GraphMoves::GraphMoves;

    void play(long steps, const std::vector<std::string> &chosen)
    {
        static const Move all[] = {MOVE(copy, false),
                                   MOVE(copy, false),
                                   MOVE(copy_rows, false),
                                   MOVE(fill, false),
                                   MOVE(launch_add, false),
                                   MOVE(launch_folds, false),
                                   MOVE(launch_folds, false),
                                   MOVE(launch_oddly, false),
                                   MOVE(change_attribute, false),
                                   MOVE(host_function, false),
                                   MOVE(write_value, false),
                                   MOVE(inspect, false),
                                   MOVE(inspect, false),
                                   MOVE(ask_pointer, false),
                                   MOVE(overrun, false),
                                   MOVE(renew_buffer, false),
                                   MOVE(use_scratch, false),
                                   MOVE(use_scratch, false),
                                   MOVE(renew_stream, false),
                                   MOVE(renew_event, false),
                                   MOVE(replay_graph, true),
                                   MOVE(poll_flag, false),
                                   MOVE(follow_pointer, false),
                                   MOVE(upload_slowly, false),
                                   MOVE(launch_graph, false),
                                   MOVE(launch_graph, false),
                                   MOVE(renew_graph, true),
                                   MOVE(recapture, true),
                                   MOVE(recapture, true),
                                   MOVE(capture_a_chain, true),
                                   MOVE(use_a_library, true),
                                   MOVE(move_a_copy_node, false),
                                   MOVE(work_beside_a_capture, true),
                                   MOVE(fill_behind_a_gate, true)};
        for (const Move &move : all)
            if (chosen.empty() || std::count(chosen.begin(), chosen.end(), move.name))
                moves.push_back(move);
        {
            std::shared_lock<std::shared_mutex> lock(device);
            set_up();
            CALL(cuMemAllocHost((void **)&flag, sizeof *flag));
            *flag = 0;
        }
        while (steps-- && !moves.empty()) {
            Move move = moves[below(moves.size())];
            move.is_alone ? device.lock() : device.lock_shared();
            (this->*move.make)();
            move.is_alone ? device.unlock() : device.unlock_shared();
        }
        std::shared_lock<std::shared_mutex> lock(device);
        for (Buffer &buffer : buffers) {
            note_hash(buffer);
            release(buffer);
        }
    }

  private:
    struct Move {
        const char *name;
        void (Moves::*make)();
        bool is_alone;
    };

    std::vector<Move> moves;

    void work_beside_a_capture()
    {
        CUgraphExec unused = capture([&](CUstream) {
            for (uint64_t count = 1 + below(6); count; count--)
                if (Move move = moves[below(moves.size())]; !move.is_alone)
                    (this->*move.make)();
        });
        CALL(cuGraphExecDestroy(unused));
    }
};

int main(int argc, char **argv)
{
    CUcontext context;
    if (argc < 3) {
        fprintf(stderr, "usage: %s SEED STEPS [MOVE...]\n", argv[0]);
        return 2;
    }
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0)) {
        fprintf(stderr, "there is no device to use\n");
        return 1;
    }
    std::string transcripts[TEAMS];
    std::vector<std::thread> directors;
    for (int team = 0; team < TEAMS; team++)
        directors.emplace_back([&, team] {
            Moves player(context, strtoull(argv[1], nullptr, 10) * TEAMS + team);
            player.play(atol(argv[2]), {argv + 3, argv + argc});
            transcripts[team] = player.transcript;
        });
    for (int team = 0; team < TEAMS; team++) {
        directors[team].join();
        printf("team %d\n%s", team, transcripts[team].c_str());
    }
}
