#include "objectives/preference.h"

namespace gloam {
namespace {

// From [samples] to [pairs].
Tensor chosen(const Tensor& values) { return values.view({-1, 2}).select(1, 0); }
Tensor rejected(const Tensor& values) { return values.view({-1, 2}).select(1, 1); }
Tensor margins(const Tensor& values) { return chosen(values) - rejected(values); }

// An answer that is certain in float32 would have infinite odds.
Tensor log_odds(const Tensor& logprobs) {
  return logprobs - at::log(-at::expm1(logprobs.clamp_max(-std::numeric_limits<float>::epsilon())));
}

double mean_of(const Tensor& values) { return values.to(at::kDouble).mean().item<double>(); }

}  // namespace

PairLoss::PairLoss(const PreferenceSettings& settings, const Batch& batch, const Tensor& reference)
    : SampleLoss(batch),
      settings_(settings),
      reference_(reference.defined() ? labels().of_rows(reference) : Tensor()) {}

Tensor PairLoss::merits(const Tensor& logprobs) const {
  return reference_.defined() ? labels().sums(logprobs - reference_) : labels().means(logprobs);
}

Tensor PairLoss::formula(const Tensor& logprobs) const {
  const double beta = settings_.beta;
  const Tensor merit = merits(logprobs);
  const Tensor of_pairs = [&] {
    switch (settings_.loss) {
      case Preference::kIpo: return (margins(merit / labels().counts()) - 1 / (2 * beta)).square();
      case Preference::kSimpo: return -at::log_sigmoid(beta * margins(merit) - settings_.gamma);
      case Preference::kOrpo: return -beta * at::log_sigmoid(margins(log_odds(merit)));
      default: return -at::log_sigmoid(beta * margins(merit));
    }
  }();
  const Tensor sft = -chosen(labels().sums(logprobs)).sum() / chosen(labels().counts()).sum();
  return of_pairs.mean() + settings_.sft_coefficient * sft;
}

Json PairLoss::review(const Tensor& logprobs) {
  const Tensor rewards = settings_.beta * merits(labels().of_rows(logprobs));
  return {{"chosen_reward", mean_of(chosen(rewards))},
          {"rejected_reward", mean_of(rejected(rewards))},
          {"margin", mean_of(margins(rewards))},
          {"accuracy", mean_of(margins(rewards) > 0)}};
}

KtoLoss::KtoLoss(const PreferenceSettings& settings, const Batch& batch, const Tensor& reference, Tensor desirable,
                 double baseline)
    : SampleLoss(batch),
      settings_(settings),
      reference_(labels().of_rows(reference)),
      desirable_(std::move(desirable)),
      baseline_(baseline) {}

Tensor KtoLoss::leads(const Tensor& logprobs) const {
  const Tensor above = labels().sums(logprobs - reference_) - baseline_;
  return at::where(desirable_, above, -above);
}

Tensor KtoLoss::formula(const Tensor& logprobs) const {
  const Tensor of_samples = at::sigmoid(-settings_.beta * leads(logprobs));
  const Tensor sft =
      -(labels().sums(logprobs) * desirable_).sum() / (labels().counts() * desirable_).sum().clamp_min(1);
  return at::where(desirable_, settings_.desirable_weight * of_samples, settings_.undesirable_weight * of_samples)
             .mean() +
         settings_.sft_coefficient * sft;
}

// A mean over no sample is NaN, which JSON writes as null.
Json KtoLoss::review(const Tensor& logprobs) {
  const Tensor own = labels().of_rows(logprobs);
  const Tensor rewards = settings_.beta * labels().sums(own - reference_);
  const double of_desirable = mean_of(rewards.masked_select(desirable_));
  const double of_others = mean_of(rewards.masked_select(desirable_.logical_not()));
  return {{"chosen_reward", of_desirable},
          {"rejected_reward", of_others},
          {"margin", of_desirable - of_others},
          {"accuracy", mean_of(leads(own) > 0)},
          {"kl", baseline_}};
}

}  // namespace gloam
