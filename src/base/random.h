// Random numbers that are the same on every platform and standard library.
#pragma once

#include <cstdint>
#include <string_view>

namespace gloam {

// The SplitMix64 finaliser: every bit of the result depends on every bit of `value`.
constexpr uint64_t scramble(uint64_t value) {
  value += 0x9e3779b97f4a7c15U;
  value = (value ^ (value >> 30U)) * 0xbf58476d1ce4e5b9U;
  value = (value ^ (value >> 27U)) * 0x94d049bb133111ebU;
  return value ^ (value >> 31U);
}

// A seed for one use of `seed`. Chained, it also fingerprints a sequence.
constexpr uint64_t derive(uint64_t seed, uint64_t use) { return scramble(scramble(seed) ^ use); }

constexpr uint64_t derive(uint64_t seed, std::string_view use) {
  for (size_t start = 0; start < use.size(); start += sizeof(uint64_t)) {
    uint64_t word = 0;
    for (const char letter : use.substr(start, sizeof word)) word = word << 8U | static_cast<unsigned char>(letter);
    seed = derive(seed, word);
  }
  return derive(seed, use.size());
}

}  // namespace gloam
