// The server is asked only twice, with the adapter and without. gloam then scores the same tokens with kinds of module
// switched off, and looks for the set that explains the server's numbers best. Around that set, a regression on each
// kind's effect says what share of it the server has, and how surely. So no altered adapter must reach the server.
#include "tasks/server_check.h"

#include "base/log.h"
#include "data/token_rows.h"
#include "tasks/job.h"

namespace gloam {
namespace {

constexpr int64_t kSampledTokens = 64;
constexpr double kLeastNoise = 1e-5;          // of a float32 log-probability
constexpr double kMostUsefulError = 0.15;     // three of which still tell a share of 0 from one of 1
constexpr double kLeastSlack = 0.2;           // since effects are not quite linear
constexpr double kWorthwhileRemainder = 0.9;  // of the squared gap, for a set to explain it better

using Muted = std::vector<bool>;  // by kind

// "self_attn.q_a_proj", "mlp.experts.up_proj" or "lm_head"
std::string kind_of_module(const Projection& projection) {
  const std::vector<std::string> parts = split(kind_of(projection.name()), '.');
  const auto layer = std::ranges::find(parts, "*");
  std::vector<std::string> kept;
  std::remove_copy(layer == parts.end() ? parts.begin() : layer, parts.end(), std::back_inserter(kept), "*");
  return join(kept, ".");
}

std::vector<std::string> adapted_kinds(const Model& model) {
  std::vector<std::string> kinds;
  for (const Projection& projection : model.registry().projections) {
    if (!projection.adapted()) continue;
    const std::string kind = kind_of_module(projection);
    if (std::ranges::count(kinds, kind) == 0) kinds.push_back(kind);
  }
  return kinds;
}

// Sequences, and the server's log-probabilities of the last tokens of each.
class Comparison {
 public:
  Comparison(Engine& engine, const Json& sequences) : engine_(engine), kinds_(adapted_kinds(engine.model())) {
    std::vector<int64_t> rows;
    std::vector<double> theirs;
    int64_t end = 0;
    for (const Json& sequence : sequences) {
      TokenRow& row = rows_.emplace_back(TokenRow{sequence.at("ids"), sequence.at("ids")});
      const Json& logprobs = sequence.at("logprobs");
      std::fill(row.labels.begin(), row.labels.end() - std::ssize(logprobs), kNoLabel);
      end += std::ssize(row.ids);
      for (int64_t index = 0; index < std::ssize(logprobs); ++index) {
        rows.push_back(end - 1 - std::ssize(logprobs) + index);
        theirs.push_back(logprobs[index]);
      }
    }
    require<SharedError>(!rows.empty(), "the server gave no log-probabilities to compare. Use longer samples.");
    compared_rows_ = index_tensor(rows);
    theirs_ = at::tensor(theirs, at::kDouble);
  }

  Gap gap(bool with_adapter) {
    const Tensor gaps = residual(all(!with_adapter)).abs();
    return {gaps.numel(), gaps.mean().item<double>(), gaps.max().item<double>()};
  }

  std::vector<AppliedShare> shares() {
    std::vector<AppliedShare> found = regress(all(true), {all(false)});
    found.front().modules = "the whole adapter";
    const Muted best = best_explanation();
    const std::vector<AppliedShare> toward_neighbours = regress(best, neighbours_of(best));
    for (size_t kind = 0; kind < kinds_.size(); ++kind) {
      const auto& [unnamed, share, error] = toward_neighbours[kind];
      found.push_back({kinds_[kind], best[kind] ? share : 1 - share, error});
    }
    return found;
  }

 private:
  Muted all(bool muted) const { return Muted(kinds_.size(), muted); }  // NOLINT(*-braced-init-list): that is two flags

  static std::vector<Muted> neighbours_of(const Muted& muted) {
    std::vector<Muted> neighbours(muted.size(), muted);
    for (size_t kind = 0; kind < muted.size(); ++kind) neighbours[kind][kind].flip();
    return neighbours;
  }

  // The server's log-probabilities less gloam's.
  const Tensor& residual(const Muted& muted) {
    Tensor& known = residuals_[muted];
    if (known.defined()) return known;
    for (Projection& projection : engine_.model().registry().projections) {
      if (!projection.adapted()) continue;
      projection.mute_adapter(muted[std::ranges::find(kinds_, kind_of_module(projection)) - kinds_.begin()]);
    }
    log::status(concat("scoring, round ", residuals_.size()));
    std::vector<Sample> samples;
    samples.reserve(rows_.size());
    for (const TokenRow& row : rows_) samples.push_back(row.sample());
    known = theirs_ - engine_.logprobs(Batch(std::move(samples))).index_select(0, compared_rows_);
    log::status("");
    require<SharedError>(known.isfinite().all().item<bool>(),
                         "a log-probability is not finite. Check the model's weights.");
    return known;
  }

  double squared_gap(const Muted& muted) { return residual(muted).square().sum().item<double>(); }

  // How far the server lies from `start` toward each of the others, by least squares.
  std::vector<AppliedShare> regress(const Muted& start, const std::vector<Muted>& others) {
    const Tensor wanted = residual(start);
    Tensors rows;
    for (const Muted& other : others) rows.push_back(wanted - residual(other));
    const Tensor effects = at::stack(rows);
    const Tensor ridge = at::eye(effects.size(0), at::kDouble) * kLeastNoise * kLeastNoise;  // for an effect of 0
    const Tensor inverse = (effects.mm(effects.t()) + ridge).inverse();
    const Tensor shares = inverse.mv(effects.mv(wanted));
    const int64_t freedom = wanted.numel() - effects.size(0);
    const auto left = (wanted - effects.t().mv(shares)).square().sum().item<double>();
    const double noise = freedom > 0 ? std::max(std::sqrt(left / static_cast<double>(freedom)), kLeastNoise) : HUGE_VAL;
    std::vector<AppliedShare> found;
    found.reserve(others.size());
    for (int64_t index = 0; index < shares.size(0); ++index) {
      found.push_back({"", shares[index].item<double>(), noise * std::sqrt(inverse[index][index].item<double>())});
    }
    return found;
  }

  // Trained modules push the same way, so one at a time they can stand in for each other. The regression sees them
  // together, and its proposal competes with the single changes.
  Muted best_explanation() {
    const auto best_of = [this](const std::vector<Muted>& sets) {
      return *std::ranges::min_element(sets, {}, [this](const Muted& muted) { return squared_gap(muted); });
    };
    for (Muted best = best_of({all(false), all(true)});;) {
      std::vector<Muted> candidates = neighbours_of(best);
      const std::vector<AppliedShare> toward = regress(best, candidates);
      Muted& proposal = candidates.emplace_back(best);
      for (size_t kind = 0; kind < proposal.size(); ++kind) {
        if (toward[kind].share > 0.5) proposal[kind].flip();
      }
      const Muted better = best_of(candidates);
      if (squared_gap(better) >= kWorthwhileRemainder * squared_gap(best)) return best;
      best = better;
    }
  }

  Engine& engine_;
  std::vector<std::string> kinds_;
  std::vector<TokenRow> rows_;
  Tensor compared_rows_;  // of their batch
  Tensor theirs_;
  std::map<Muted, Tensor> residuals_;
};

// Spread over the dataset. The server continues each from its first label, or a text from its middle.
Json what_to_probe(const Dataset& dataset, const ServerSettings& settings, const Folders& folders) {
  Json sequences = Json::array();
  Json prompts = Json::array();
  const int64_t count = std::min(settings.samples, dataset.size());
  for (int64_t index = 0; index < count; ++index) {
    const Sample sample = dataset.sample(index * dataset.size() / count);
    const int64_t unlabelled =
        std::ranges::find_if(sample.labels, [](int32_t label) { return label != kNoLabel; }) - sample.labels.begin();
    const int64_t prompt = 1 < unlabelled && unlabelled < sample.size() ? unlabelled : ceil_div(sample.size(), 2);
    sequences.push_back(std::vector(sample.ids.begin(), sample.ids.end()));
    prompts.push_back(std::vector(sample.ids.begin(), sample.ids.begin() + prompt));
  }
  return {{"adapter", folders.adapter ? Json(fs::canonical(*folders.adapter).string()) : Json()},
          {"sequences", sequences},
          {"prompts", prompts},
          {"new_tokens", kSampledTokens}};
}

}  // namespace

Applied AppliedShare::verdict() const {
  if (standard_error > kMostUsefulError) return Applied::kUnclear;
  const double slack = std::max(kLeastSlack, 3 * standard_error);
  if (std::abs(share - 1) <= slack) return Applied::kFully;
  return std::abs(share) <= slack ? Applied::kNot : Applied::kInPart;
}

ServerFindings check_server(const JobSettings& job_settings, const ServerSettings& settings, World& world) {
  TextWorker worker;
  Json request{{"op", "probe"},
               {"url", settings.url},
               {"timeout", settings.timeout},
               {"served_adapter", settings.served_adapter ? Json(*settings.served_adapter) : Json()}};
  const auto probe = [&] { return world.from_leader([&] { return worker.request(request); }); };
  probe();  // a wrong URL or key shows before the model is loaded
  Job job(job_settings, world);
  Engine& engine = job.engine();
  require<SharedError>(engine.loaded().whole_tensors().empty(), "servers take no whole modules from an adapter, and ",
                       "this one has some. Merge it with `gloam export`, serve that, and verify it as --model.");
  request.update(what_to_probe(job.dataset(), settings, engine.loaded().folders()));
  const Json replies = probe();
  ServerFindings findings{replies.at("server"), replies.at("model"), {}};
  for (const char* phase : {"prefill", "decoding"}) {
    PhaseFindings& found = findings.phases.emplace_back(
        PhaseFindings{phase, Comparison(engine, replies.at("base").at(phase)).gap(/*with_adapter=*/false)});
    if (!replies.contains("adapted")) continue;
    Comparison adapted(engine, replies["adapted"].at(phase));
    found.adapted = adapted.gap(/*with_adapter=*/true);
    // Beside another model, the adapter's effects would mean nothing.
    if (found.base.mean <= settings.tolerance) found.shares = adapted.shares();
  }
  return findings;
}

}  // namespace gloam
