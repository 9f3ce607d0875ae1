// Draws answers from vLLM or SGLang, which holds the base and is handed each new adapter.
#pragma once

#include "methods/go_between.h"
#include "methods/method.h"

namespace gloam {

class ServerSampler {
 public:
  // Refuses an adapter that the server would not apply whole. The server must be able to read `scratch`.
  ServerSampler(const OnPolicySettings& settings, const Engine& engine, GoBetween& go_between, const fs::path& scratch);
  ServerSampler(const ServerSampler&) = delete;
  ServerSampler& operator=(const ServerSampler&) = delete;
  ~ServerSampler();

  // As Engine::generate, with the engine's adapter as it is now.
  std::vector<Answer> draw(Engine& engine, const std::vector<Prompt>& prompts, const Sampling& sampling);

  // A server may load an adapter and then ignore it. That is too small a gap to notice while the adapter is young, so
  // this asks which model the sampler's log-probabilities of these samples are closer to.
  void check(Engine& engine, std::span<const Sample> samples, double temperature) const;

 private:
  void remove_adapter() const;

  GoBetween* go_between_;
  Json address_;  // the fields that every request has
  std::string name_;
  fs::path scratch_;
  fs::path adapter_;      // the latest. The server may read it again at any time.
  int64_t version_;       // it starts from the clock, since a server outlives the starts of a run
  bool answers_ = false;  // whether the server answered the latest request
};

}  // namespace gloam
