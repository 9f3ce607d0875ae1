// A thread writes one octet of one head.
#include "kernels/cuda/kernel.h"
#include "kernels/cuda/rowwise/octets.h"

namespace gloam::kernels::cuda {
namespace {

struct RotateKernel {
  using Problem = Rotate;
  static constexpr int kThreads = 256;
  struct Shared {};

  static bool fits(const Problem& problem, const Card& /*card*/) {
    return problem.width % kOctet == 0 && problem.first_channel % kOctet == 0 && problem.pairs % kOctet == 0;
  }
  static int64_t blocks(const Problem& problem) {
    return blocks_for(problem.tokens * problem.heads * problem.width / kOctet, kThreads);
  }

  // `column` is the octet's among the token's channels, and `channel` among those of its head that are turned.
  GLOAM_DEVICE static Octet turn(const Problem& problem, const Octet& own, int64_t token, int64_t column,
                                 int64_t channel) {
    const float* cosines = problem.cosines + token * problem.pairs;
    const float* sines = problem.sines + token * problem.pairs;
    const float direction = problem.inverse ? -1.0F : 1.0F;
    if (problem.interleaved) {
      const auto cosine = load<Vector<float, 4>>(cosines + channel / 2);
      const auto sine = load<Vector<float, 4>>(sines + channel / 2);
      return octet_of([&](int index) {
        const float sign = index % 2 == 0 ? -direction : direction;
        return own[index] * cosine.values[index / 2] + own[index ^ 1] * sine.values[index / 2] * sign;
      });
    }
    const bool second = channel >= problem.pairs;
    const int64_t pair = second ? channel - problem.pairs : channel;
    const Octet other = load_octet(problem.x, token, second ? column - problem.pairs : column + problem.pairs);
    return own * load_octet(cosines + pair) + other * load_octet(sines + pair) * (second ? direction : -direction);
  }

  GLOAM_DEVICE static void run(const Problem& problem, Shared& /*shared*/) {
    const int64_t element = (int64_t{block_index()} * kThreads + thread_index()) * kOctet;
    const int64_t token = element / (problem.heads * problem.width);
    if (token >= problem.tokens) return;
    const int out_column = static_cast<int>(element - token * problem.heads * problem.width);
    const int width = static_cast<int>(problem.width);
    const int64_t column = out_column / width * problem.head_stride + out_column % width;
    const int64_t channel = out_column % width - problem.first_channel;
    const Octet own = load_octet(problem.x, token, column);
    const bool turned = 0 <= channel && channel < 2 * problem.pairs;
    store_octet(problem.out, token, out_column, turned ? turn(problem, own, token, column, channel) : own);
  }
};

const Registration<RotateKernel> kRotate;

}  // namespace
}  // namespace gloam::kernels::cuda
