#!/usr/bin/env bash
# Usage: examples/pretrain/run.sh
#
# Takes a small model through GLM-5's recipe on the King James Bible, and plots the result: see docs/pretraining-example.md.
# Everything is written to runs/pretrain. GLOAM may name the program, which is otherwise built.
source "$(dirname "$0")/../../scripts/common.sh"

install_packages bible-kjv gnuplot-nox jq
[[ -n ${GLOAM:-} ]] || scripts/build
here=examples/pretrain out=runs/pretrain

gloam() {
  say "gloam $*"
  "${GLOAM:-build/gloam}" "$@"
}

data=(--dataset "$out/old-testament.txt" --dataset "$out/new-testament.txt" --max-length 512)

# Usage: score LABEL MODEL [OPTION...]
score() {
  gloam eval "${data[@]}" --eval-share 0.02 --json --model "${@:2}" |
    jq -r --arg name "$1" '[$name, .loss] | @tsv' | tee -a $out/held-out.tsv
}

mkdir -p $out
bible -l100000 gen1:1-mal4:6 >$out/old-testament.txt
bible -l100000 mat1:1-rev22:21 >$out/new-testament.txt
: >$out/held-out.tsv

gloam init --config $here/model/config.json --output-dir $out/new --overwrite
gloam train $here/1-dense.yaml --overwrite
score "dense, on 128 tokens" $out/dense/final
gloam train $here/2-longer.yaml --overwrite
score "dense, on 512 tokens" $out/longer/final

checkpoints=("$out"/longer/checkpoint-*)
gloam export --model "${checkpoints[0]}" --output-dir $out/indexed --overwrite \
  --model-type glm_moe_dsa --index-topk 32 --index-n-heads 4 --index-head-dim 32
score "sparse, random indexers" $out/indexed
gloam train $here/3-warm-up.yaml --overwrite
score "sparse, after warm-up" $out/warm-up/final
gloam train $here/4-sparse.yaml --overwrite
score "sparse, after sparse training" $out/sparse/final

gloam index-search --model $out/sparse/final "${data[@]}" --search-samples 16 --keep 2 --json >$out/search.json
searched=$(jq -r '.rounds[-1].pattern' $out/search.json)
uniform=$(jq -r '.rounds[-1].uniform_pattern' $out/search.json)
gloam export --model $out/sparse/final --index-pattern "$searched" --output-dir $out/pruned --overwrite
score "searched pattern $searched" $out/pruned
score "uniform pattern $uniform" $out/sparse/final --index-pattern "$uniform"

gloam preview --model $out/pruned "${data[@]}" --limit 32 --json | jq -c '{input_ids}' >$out/some.jsonl
gloam eval --model $out/pruned --dataset $out/some.jsonl
"$venv/bin/python" $here/score_with_transformers.py $out/pruned $out/some.jsonl

mkdir -p $out/hybrid-config
cp $here/model/tokenizer*.json $out/hybrid-config # which init takes from beside a config.json
cp $here/hybrid.json $out/hybrid-config/config.json
gloam init --config $out/hybrid-config/config.json --output-dir $out/hybrid --overwrite
gloam train $here/runaway.yaml --output-dir $out/unclipped --overwrite
gloam train $here/runaway.yaml --output-dir $out/clipped --overwrite --qk-clip 30

gnuplot -e "out = '$out'" $here/plots.gnuplot
say "The plots are $out/stages.svg and $out/qk-clip.svg"
