# Draws the runs in the folder `out`, and writes the plots there.
metric(run, key) = sprintf("< jq -r 'select(.loss) | [.step, %s] | select(.[1]) | @tsv' %s/%s/metrics.jsonl", key, out, run)
held_out(key) = sprintf("< jq -r 'select(.eval_set) | [.step, %s] | @tsv' %s/sparse/metrics.jsonl", key, out)
phases = system(sprintf("jq -r 'select(.continued_from) | .step' %s/sparse/metrics.jsonl", out))
rounds(key) = sprintf("< jq -r '.rounds[] | [.indexers, %s] | @tsv' %s/search.json", key, out)

set datafile separator tab
set style data lines
set border 3
set tics nomirror
set linetype 1 linecolor "#0072b2" linewidth 1.5 pointtype 7 pointsize 0.6
set linetype 2 linecolor "#d55e00" linewidth 1.5 pointtype 5 pointsize 0.6
set xlabel "step"

set terminal svg size 900,640 font "sans-serif,13" background "white"
set output out."/stages.svg"
set multiplot layout 2,2
do for [step in phases] { set arrow from first step, graph 0 to first step, graph 1 nohead dashtype 3 linecolor "gray40" }
set title "The four phases: held-out loss"
plot held_out(".eval_loss") with linespoints title "next token", held_out(".eval_mtp_loss") with linespoints title "MTP"
unset arrow

set title "Each indexer's recall of attention mass"
set xtics 50
plot for [layer = 0:6] metric("sparse", sprintf(".indexer_recall[\"%d\"]", layer)) linetype 1 linewidth 1 notitle

set title "Search: loss on its own samples"
set xlabel "indexers kept"
set xtics 1
plot rounds(".loss") with linespoints title "searched", rounds(".uniform_loss") with linespoints title "uniform"

set title "Held-out loss"
unset xlabel
set xtics 0.5
set yrange [6.5:-0.5]
set offsets graph 0.1, graph 0.3, 0, 0
plot out."/held-out.tsv" using 2:0:ytic(1) with points notitle, \
     "" using 2:0:(sprintf("%.3f", $2)) with labels left offset 0.7,0 notitle
unset multiplot

unset offsets
set autoscale
set xtics autofreq
set ytics autofreq
set xlabel "step"
set terminal svg size 900,320 font "sans-serif,13" background "white"
set output out."/qk-clip.svg"
set multiplot layout 1,2
set title "Loss"
plot metric("clipped", ".loss") title "QK-Clip at 30", metric("unclipped", ".loss") title "without"
set title "Largest attention logit"
set logscale y
plot metric("clipped", ".max_attention_logit") notitle, metric("unclipped", ".max_attention_logit") notitle
unset multiplot
