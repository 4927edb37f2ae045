// The input of batched NMS, for the CPU and the CUDA kernels.
#pragma once

#include <cstdint>

#include "box.h"
#include "export.h"

namespace sgg {

// Mirrored in sgg/ops/kernels/nms.py.
struct NmsProblem {
  const Box* boxes;       // (count), by group and then by falling score
  const int64_t* groups;  // (count), rising from 0 without gaps
  bool* keep;             // (count), the result
  int64_t count;
  int64_t limit;  // of the survivors of each group
  float threshold;

  SGG_SHARED int64_t group_count() const { return count ? groups[count - 1] + 1 : 0; }

  // The first box of a group, or `count` for the group after the last.
  SGG_SHARED int64_t group_start(int64_t group) const {
    int64_t low = 0, high = count;
    while (low < high) {
      const int64_t middle = low + (high - low) / 2;
      if (groups[middle] < group) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

  SGG_SHARED bool suppresses(const Box& better, const Box& worse) const {
    return iou(better, worse) > threshold;
  }
};

}  // namespace sgg
