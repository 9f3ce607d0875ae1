// A method makes a loss of a step's examples, in two parts.
//
// First it *gathers* an experience: the samples, and whatever else comes from outside the model's arithmetic, such as
// sampled answers and their rewards. Then it turns that into a *lesson*, with no more than the model's own
// log-probabilities. `verify` hands one experience to two engines, and so proves all that lies in the second part.
//
// Every rank makes the same calls, and gets the same results.
#pragma once

#include "data/dataset.h"
#include "data/token_rows.h"
#include "methods/scoring.h"
#include "methods/settings.h"

namespace gloam {

// A step, counted from 1, and the run's number of them.
struct Moment {
  int64_t step = 0;
  int64_t steps = 0;
};

struct Experience {
  std::vector<Sample> samples{};
  std::shared_ptr<const std::vector<TokenRow>> drawn{};  // what the samples point to, if not to a dataset

  Tensor desirable{};  // under KTO: [samples], boolean
  Tensor rewards{};    // under GRPO: see objectives/advantages.h

  Json metrics = Json::object();  // for metrics.jsonl
  std::vector<Json> rollouts{};   // for rollouts.jsonl
};

struct Lesson {
  Batch batch;
  std::unique_ptr<Objective> objective;
  std::unique_ptr<ChoiceObserver> routing{};  // if the sampler's is replayed
};

class Method {
 public:
  // What the training loop must know of a method.
  struct Traits {
    int64_t updates_per_step = 1;
    bool has_reference = false;
    bool may_be_idle = false;      // a sound model's gradient may be exactly zero
    const char* measure = "loss";  // the metric that shows its progress
    bool measure_rises = false;    // as it learns
  };

  Method(const Method&) = delete;
  Method& operator=(const Method&) = delete;
  virtual ~Method() = default;

  const Traits& traits() const { return traits_; }

  // Fingerprints of what else a resumed run must not change.
  virtual Json identity() const { return Json::object(); }

  // Changes with what its measure depends on, and a resumed run may change: the code of the rewards.
  virtual uint64_t yardstick() const { return 0; }

  virtual Experience gather(Engine& engine, const Dataset& dataset, std::span<const int64_t> examples,
                            Moment moment) = 0;

  // The lesson points into the experience.
  virtual Lesson prepare(const Experience& experience, Scorer& scorer) const = 0;

  // The metrics of a whole set, among them the traits' measure. They need not be finite.
  virtual Json evaluate(Scorer& scorer, const Dataset& dataset, Moment moment) = 0;

 protected:
  explicit Method(Traits traits) : traits_(traits) {}

 private:
  Traits traits_;
};

struct MethodContext {
  World& world;
  Json text_options;  // see python/gloam_worker/options.py
  fs::path scratch;   // a folder for the adapters that a server is to load
};

// It refuses a model that the method cannot work with.
std::unique_ptr<Method> make_method(const MethodSettings& settings, const Engine& engine, const MethodContext& context);

}  // namespace gloam
