dataset: [a.jsonl, "b c.csv"]
columns: {Frage: instruction, text: null}
template-args: enable_thinking=false,effort=1.5
target_modules:
  - &name o_proj
  - *name
time-limit: 1-23:30:00
Shuffle: no
optimizer: Muon
