// Greedy NMS, one task a group.
#include "nms.h"

#include <vector>

#include "cpu/parallel.h"
#include "cpu/vectors.h"

namespace sgg {
namespace {

// The boxes kept so far, one array a coordinate, so that a candidate meets many at once.
class Survivors {
 public:
  int64_t count() const { return count_; }

  void add(const Box& box) {
    const int lane = int(count_++ % kBlockSize);
    if (lane == 0) blocks_.push_back(unused_block());
    Block& block = blocks_.back();
    block.x1[lane] = box.x1;
    block.y1[lane] = box.y1;
    block.x2[lane] = box.x2;
    block.y2[lane] = box.y2;
  }

  bool suppress(const NmsProblem& problem, const Box candidate) const {
    for (const Block& block : blocks_) {
      int hits = 0;
      for (int i = 0; i < kBlockSize; ++i) {
        const Box kept{block.x1[i], block.y1[i], block.x2[i], block.y2[i]};
        hits += problem.suppresses(kept, candidate);
      }
      if (hits) return true;
    }
    return false;
  }

 private:
  static constexpr int kBlockSize = 64;

  struct alignas(64) Block {
    float x1[kBlockSize], y1[kBlockSize], x2[kBlockSize], y2[kBlockSize];
  };

  // NaN suppresses nothing, so the last block needs no loop of its own.
  static Block unused_block() {
    Block block{};
    for (float& x1 : block.x1) x1 = __builtin_nanf("");
    return block;
  }

  std::vector<Block> blocks_;
  int64_t count_ = 0;
};

void settle_group(const NmsProblem problem, int64_t group) {
  Survivors survivors;
  const int64_t end = problem.group_start(group + 1);
  for (int64_t i = problem.group_start(group); i < end; ++i) {
    const bool is_wanted = survivors.count() < problem.limit;
    problem.keep[i] = is_wanted && !survivors.suppress(problem, problem.boxes[i]);
    if (problem.keep[i]) survivors.add(problem.boxes[i]);
  }
}

}  // namespace

SGG_EXPORT const char* sgg_nms(const NmsProblem* problem, int threads) {
  return guarded([&] {
    parallel_for(problem->group_count(), threads,
                 [&](int64_t group) { vectorised([&](auto) { settle_group(*problem, group); }); });
  });
}

}  // namespace sgg
