#include "ops/gpu/recurrence.h"

#include <numeric>

#include "base/text.h"
#include "device/gpu.h"
#include "kernels/cuda/kda/problems.h"
#include "ops/backend.h"
#include "ops/gpu/proof.h"
#include "ops/gpu/views.h"
#include "ops/recurrence.h"

namespace gloam::ops {
namespace {

namespace kda = kernels::cuda::kda;
using kernels::cuda::BFloat16;

kda::Narrow narrow_view(const Tensor& tensor) { return device_heads<BFloat16>(tensor); }
kda::Wide wide_view(const Tensor& tensor) { return device_heads<float>(tensor); }

kda::Inputs inputs_view(const Tensors& inputs) {
  return {narrow_view(inputs[kQueries]), narrow_view(inputs[kKeys]), narrow_view(inputs[kValues]),
          wide_view(inputs[kLogDecays]), wide_view(inputs[kBetas])};
}

kda::Sizes sizes_of(const Tensors& inputs) {
  return {.heads = inputs[kValues].size(1), .key_width = inputs[kKeys].size(2), .value_width = inputs[kValues].size(2)};
}

// One call, as the kernels take it.
class Chunked {
 public:
  Chunked(const Tensors& inputs, const RecurrencePlan& plan)
      : inputs_{aligned_rows(inputs[kQueries].to(at::kBFloat16)), aligned_rows(inputs[kKeys].to(at::kBFloat16)),
                aligned_rows(inputs[kValues].to(at::kBFloat16)), aligned_rows(inputs[kLogDecays].to(at::kFloat)),
                inputs[kBetas].to(at::kFloat)},
        initial_(plan.initial),
        sizes_(sizes_of(inputs)) {
    list_chunks(plan);
    prepare();
  }

  Tensor forward(const Shape& out_shape) const {
    const Tensor out = at::empty(out_shape, float32_like(initial_));
    kda::Scan problem = scan();
    problem.out = wide_view(out);
    gpu()->launch(problem);
    return out;
  }

  Tensors backward(const Tensor& gradient) && {
    const Tensor errors = empty_rows(sizes_.value_width);
    const Tensor states = empty_snapshots();
    kda::Scan again = scan();
    again.errors = narrow_view(errors);
    again.states = device_data<BFloat16>(states);
    gpu()->launch(again);

    const Tensor incoming = aligned_rows(gradient);
    const Tensor to_out = aligned_rows(rows_of(incoming, {0, errors.size(0)}).to(at::kBFloat16));
    const Tensor to_values = empty_rows(sizes_.value_width);
    const Tensor to_writes = empty_rows(sizes_.value_width);
    const Tensor to_states = empty_snapshots();
    gpu()->launch(kda::ScanBackward{.sizes = sizes_,
                                    .runs = runs(),
                                    .prepared = prepared_view(),
                                    .out_gradient = narrow_view(to_out),
                                    .kept_gradients = wide_view(incoming),
                                    .value_gradients = narrow_view(to_values),
                                    .write_gradients = narrow_view(to_writes),
                                    .state_gradients = device_data<BFloat16>(to_states)});
    prepared_.clear();

    Tensors gradients{empty_rows(sizes_.key_width), empty_rows(sizes_.key_width), to_values,
                      empty_rows(sizes_.key_width, at::kFloat), empty_rows(1, at::kFloat)};
    gpu()->launch(kda::Gradients{.sizes = sizes_,
                                 .chunks = chunks(),
                                 .inputs = inputs_view(inputs_),
                                 .errors = narrow_view(errors),
                                 .out_gradient = narrow_view(to_out),
                                 .write_gradients = narrow_view(to_writes),
                                 .states = device_data<BFloat16>(states),
                                 .state_gradients = device_data<BFloat16>(to_states),
                                 .gradients = inputs_view(gradients)});
    return gradients;
  }

 private:
  // The longest runs come first, so that none is left to finish alone.
  void list_chunks(const RecurrencePlan& plan) {
    std::vector<size_t> order(plan.runs.size());
    std::iota(order.begin(), order.end(), 0);  // NOLINT(modernize-use-ranges): ranges::iota is C++23
    std::ranges::stable_sort(order, std::greater(), [&](size_t index) { return plan.runs[index].rows.size(); });
    std::vector<int64_t> runs;
    std::vector<int64_t> chunks;
    for (const size_t index : order) {
      const Run& run = plan.runs[index];
      runs.insert(runs.end(),
                  {run.rows.begin, run.rows.size(), sizes_.chunks, run.position > 0 ? 1 : 0, plan.state_rows[index]});
      for (const Range rows : pieces(run.rows, kda::kChunkTokens)) {
        chunks.insert(chunks.end(), {rows.begin, rows.size()});
        ++sizes_.chunks;
      }
    }
    sizes_.runs = std::ssize(order);
    runs_ = index_tensor(runs, initial_.device());
    chunks_ = index_tensor(chunks, initial_.device());
  }

  void prepare() {
    constexpr int64_t kScales = sizeof(kda::Scales) / sizeof(float);
    prepared_ = {
        empty_rows(sizes_.key_width),  empty_rows(sizes_.key_width),
        empty_rows(sizes_.key_width),  empty_rows(kda::kChunkTokens),
        empty_rows(kda::kChunkTokens), at::empty({sizes_.chunks, sizes_.heads, kScales}, float32_like(initial_))};
    gpu()->launch(kda::Prepare{sizes_, chunks(), inputs_view(inputs_), prepared_view()});
  }

  kda::Prepared prepared_view() const {
    return {narrow_view(prepared_[0]), narrow_view(prepared_[1]), narrow_view(prepared_[2]),
            narrow_view(prepared_[3]), narrow_view(prepared_[4]), device_data<kda::Scales>(prepared_[5])};
  }

  kda::Scan scan() const {
    return {sizes_, runs(), prepared_view(), narrow_view(inputs_[kValues]), wide_view(initial_)};
  }

  const kda::Run* runs() const { return device_data<kda::Run>(runs_); }
  const kda::Chunk* chunks() const { return device_data<kda::Chunk>(chunks_); }

  Tensor empty_rows(int64_t width, at::ScalarType type = at::kBFloat16) const {
    return at::empty(resized(inputs_[kValues].sizes(), 2, width), initial_.options().dtype(type));
  }
  Tensor empty_snapshots() const {
    return at::empty({sizes_.chunks, sizes_.heads, sizes_.value_width * sizes_.key_width}, inputs_[kValues].options());
  }

  Tensors inputs_;
  Tensor initial_;
  kda::Sizes sizes_;
  Tensor runs_;
  Tensor chunks_;
  Tensors prepared_;  // in the order of kda::Prepared
};

// A run that continues and is kept, and a packed one, with decays from hardly any to nearly all.
double proof_error(const kda::Sizes& sizes) {
  const Runs runs{{{0, 150}, 7, 0}, {{150, 171}, 0, 157}};
  const auto noise = [&](int64_t width, at::ScalarType type, uint64_t seed) {
    return proof_noise({runs.back().rows.end, sizes.heads, width}, type, seed);
  };
  const RecurrenceEnds ends{proof_noise({sizes.key_width, sizes.heads, sizes.value_width}, at::kFloat, 1), {0}};
  const Tensor rates = (proof_noise({sizes.heads, sizes.key_width}, at::kFloat, 2) * 2 - 4).exp();
  return error_against_reference(
      [&](const Backend& backend, const Tensors& in) {
        const RecurrenceResult result = recurrence(backend, {in[0], in[1], in[2], in[3], in[4]}, runs, ends);
        return at::cat({result.out, result.states[0]});
      },
      {noise(sizes.key_width, at::kBFloat16, 3), noise(sizes.key_width, at::kBFloat16, 4) / std::sqrt(sizes.key_width),
       noise(sizes.value_width, at::kBFloat16, 5), noise(sizes.key_width, at::kFloat, 6).sigmoid() * -rates,
       noise(1, at::kFloat, 7).sigmoid()});
}

}  // namespace

std::optional<RecurrenceMethod> gpu_recurrence(const Tensors& inputs) {
  const kda::Sizes sizes = sizes_of(inputs);
  const bool is_kda = inputs[kBetas].size(2) == 1 && inputs[kLogDecays].sizes() == inputs[kKeys].sizes();
  const std::string what = concat(is_kda ? "KDA" : "a recurrence other than KDA's", " with ",
                                  counted(sizes.heads, "head"), " of ", sizes.key_width, " x ", sizes.value_width);
  if (!is_kda || !gpu()->solves(kda::Prepare{sizes}) || !gpu()->solves(kda::Scan{sizes}) ||
      !gpu()->solves(kda::ScanBackward{sizes}) || !gpu()->solves(kda::Gradients{sizes})) {
    warn_of_reference(what);
    return std::nullopt;
  }
  if (!prove_once(what, [&] { return proof_error(sizes); })) return std::nullopt;
  return RecurrenceMethod{
      [](const Tensors& given, const RecurrencePlan& plan) { return Chunked(given, plan).forward(plan.out_shape); },
      [](const Tensors& given, const Tensor& gradient, const RecurrencePlan& plan) {
        return Chunked(given, plan).backward(gradient);
      }};
}

}  // namespace gloam::ops
