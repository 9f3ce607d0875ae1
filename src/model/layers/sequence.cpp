#include "model/layers/sequence.h"

#include "ops/convolution.h"
#include "ops/rowwise.h"
#include "parallel/collectives.h"

namespace gloam {
namespace {

// Rows from before this rank's runs, and where in them a row of the micro-batch is.
struct Halo {
  Tensor rows;
  std::unordered_map<int64_t, int64_t> index_of{};
};

Halo cached_halo(const Tensor& history, int64_t reach, const ops::Runs& runs) {
  Halo halo{history};
  int64_t end = 0;
  for (const ops::Run& run : runs) {
    end += reach;
    for (int64_t back = 1; back <= std::min(reach, run.position); ++back) {
      halo.index_of[run.first_key + run.position - back] = end - back;
    }
  }
  return halo;
}

// The last rows of every run that another continues. A run may be shorter than the reach, so it takes more than one.
Halo exchanged_halo(const Tensor& x, int64_t reach, const TokenLayout& layout) {
  Halo halo;
  Counts counts(layout.context().size());
  std::vector<int64_t> own_rows;
  for (const Cut& cut : layout.cuts()) {
    for (int64_t row = std::max(cut.run.rows.begin, cut.run.rows.end - reach); row < cut.run.rows.end; ++row) {
      halo.index_of.emplace(cut.run.first_key + cut.run.position_of(row), halo.index_of.size());
      ++counts[cut.rank];
      if (cut.rank == layout.context().rank()) own_rows.push_back(row);
    }
  }
  if (!halo.index_of.empty()) {
    halo.rows =
        collectives::all_gather(x.index_select(0, index_tensor(own_rows, x.device())), layout.context(), counts);
  }
  return halo;
}

// A run's outputs and last state are affine in its first state. So every rank runs at once, with the state widened by
// an identity matrix whose columns come out as the linear parts. The ranks then exchange those small maps, and each
// composes the states that its runs really start from. No rank waits for another's recurrence.
Tensor recur_across_ranks(const ops::Backend& backend, ops::RecurrenceInputs inputs, const TokenLayout& layout) {
  const int64_t heads = inputs.values.size(1);
  const int64_t key_width = inputs.keys.size(2);
  const int64_t value_width = inputs.values.size(2);
  inputs.values = at::constant_pad_nd(inputs.values, {0, key_width});
  const Tensor identity = at::constant_pad_nd(at::eye(key_width, float32_like(inputs.values)), {value_width, 0});
  ops::RecurrenceEnds ends{identity.unsqueeze(1).expand({-1, heads, -1})};
  Counts counts(layout.context().size());
  for (const Cut& cut : layout.cuts()) {
    ++counts[cut.rank];
    if (cut.rank == layout.context().rank()) ends.kept_runs.push_back(cut.index);
  }
  const ops::RecurrenceResult local = ops::recurrence(backend, inputs, layout.runs(), ends);
  const Tensor gathered = collectives::all_gather(local.states, layout.context(), counts);

  // map: [rows, heads, value width + key width]. state: [key width, heads, value width], or undefined for zeros.
  const auto apply = [&](const Tensor& map, const Tensor& state) {
    const Tensors parts = map.split_with_sizes({value_width, key_width}, 2);
    return state.defined() ? parts[0] + at::einsum("rhk,khv->rhv", {parts[1], state}) : parts[0];
  };
  using Place = std::pair<int64_t, int64_t>;  // a sample, by its first key, and a position in it
  std::map<Place, std::pair<int64_t, Tensor>> maps_from;
  const Tensors maps = gathered.unbind();
  for (size_t index = 0; index < maps.size(); ++index) {
    const ops::Run& run = layout.cuts()[index].run;
    maps_from[{run.first_key, run.position}] = {run.reach(), maps[index]};
  }
  std::map<Place, Tensor> state_at;
  for (const auto& [from, to] : maps_from) state_at[{from.first, to.first}] = apply(to.second, state_at[from]);

  // The first, empty part keeps the exchange in the backward pass of a rank that needs no state.
  Tensors outputs{apply(gathered.flatten(0, 1).narrow(0, 0, 0), {})};
  std::vector<int64_t> sizes;
  for (const ops::Run& run : layout.runs()) sizes.push_back(run.rows.size());
  const Tensors parts = sizes.empty() ? Tensors() : local.out.split_with_sizes(sizes);
  for (size_t index = 0; index < parts.size(); ++index) {
    const ops::Run& run = layout.runs()[index];
    outputs.push_back(apply(parts[index], state_at[{run.first_key, run.position}]));
  }
  return at::cat(outputs);
}

Tensor recur_from_cache(const ops::Backend& backend, const ops::RecurrenceInputs& inputs, const CachedRuns& cache,
                        const void* owner) {
  const Tensor& values = inputs.values;
  const Tensor& states =
      cache.states(owner, {values.size(1), inputs.keys.size(2), values.size(2)}, float32_like(values));
  if (cache.decodes() || cache.runs().empty()) return ops::recurrence_step(backend, inputs, states, cache.slots());
  ops::RecurrenceEnds ends{states[cache.slots().front()].transpose(0, 1).contiguous()};
  for (int64_t run = 0; run < std::ssize(cache.runs()); ++run) ends.kept_runs.push_back(run);
  const ops::RecurrenceResult result = ops::recurrence(backend, inputs, cache.runs(), ends);
  cache.store_states(owner, result.states.transpose(1, 2));
  return result.out;
}

}  // namespace

Tensor convolve_samples(const ops::Backend& backend, const Tensor& x, const Tensor& weight, const Tensor& bias,
                        const MicroBatch& micro_batch, const void* owner) {
  const int64_t taps = weight.size(2);
  const Halo halo = micro_batch.cache ? cached_halo(micro_batch.cache->exchange_history(owner, x, taps - 1), taps - 1,
                                                    micro_batch.layout.runs())
                                      : exchanged_halo(x, taps - 1, micro_batch.layout);
  std::vector<int64_t> sources;
  for (const ops::Run& run : micro_batch.layout.runs()) {
    for (int64_t row = run.rows.begin; row < run.rows.end; ++row) {
      for (int64_t source = row - taps + 1; source <= row; ++source) {
        const int64_t position = run.position_of(source);
        if (position < 0) {
          sources.push_back(-1);
        } else {
          sources.push_back(source >= run.rows.begin ? source : x.size(0) + halo.index_of.at(run.first_key + position));
        }
      }
    }
  }
  return ops::short_convolution(backend, halo.rows.defined() ? at::cat({x, halo.rows}) : x,
                                index_tensor(sources).view({x.size(0), taps}), weight.squeeze(1), bias);
}

// That is an RMS norm with a constant weight.
Tensor unit_heads(const ops::Backend& backend, const Tensor& heads, double scale) {
  constexpr double kLengthEpsilon = 1e-6;
  const auto width = static_cast<double>(heads.size(2));
  const Tensor weight = at::full({heads.size(2)}, scale / std::sqrt(width), float32_like(heads));
  return ops::rms_norm(backend, heads.flatten(0, 1), weight, kLengthEpsilon / width).view(heads.sizes());
}

Tensor recur_samples(const ops::Backend& backend, const ops::RecurrenceInputs& inputs, const MicroBatch& micro_batch,
                     const void* owner) {
  if (!micro_batch.layout.cuts().empty()) return recur_across_ranks(backend, inputs, micro_batch.layout);
  if (micro_batch.cache) return recur_from_cache(backend, inputs, *micro_batch.cache, owner);
  return ops::recurrence(backend, inputs, micro_batch.layout.runs()).out;
}

}  // namespace gloam
