#!/usr/bin/env bash
# Makes the paper's comparison at full size. Stop it when you like: the same command carries on.
#   bash reproduce.sh             the real data, into runs/reproduce
#   bash reproduce.sh --sample    a rehearsal on a few examples, into runs/reproduce-sample
# Any further flags, such as --seed 1, go to every training command and into the folder's name. $OUT names another.
set -euo pipefail
cd "$(dirname "$0")"

# Other flags make another experiment, which must not find this one's finished runs.
name=$(printf %s "reproduce $*" | tr -cs '[:alnum:].' - | cut -c 1-200)
out=${OUT:-runs/${name%-}}
if [[ " $* " == *" --sample "* ]]; then
  set -- --limit 16 --epochs 1 "$@"
fi
echo "Expect an estimated 6 to 10 hours on two CPU cores without bfloat16, or a few minutes with --sample."

# Tables 2 and 3: the paper's stream. Both methods get the same epochs and steps.
python train.py --tasks sst srl woz --out "$out/adapters" "$@"
python lamol.py --tasks sst srl woz --out "$out/lamol" "$@"

# Amazon is the fourth task. It is learnt in a copy, so that the runs above keep their three tasks.
for method in adapters lamol; do
  if [ ! -d "$out/$method-amazon" ]; then
    mkdir -p "$out/$method-copying"
    cp -Rp "$out/$method/." "$out/$method-copying"
    mv "$out/$method-copying" "$out/$method-amazon"  # only now, so that a stop leaves no half of a run
  fi
done
python train.py --tasks amazon --epochs 1 --out "$out/adapters-amazon" "$@"
python lamol.py --tasks amazon --epochs 1 --out "$out/lamol-amazon" "$@"

# The lower bound: one task after another, with nothing against forgetting.
python lamol.py --tasks sst srl woz --method finetune --out "$out/finetune" "$@"

python report.py "$out/adapters" "$out/lamol" "$out/finetune" --plots "$out/plots" > "$out/tables.md"
python report.py "$out/adapters-amazon" "$out/lamol-amazon" > "$out/tables-amazon.md"
echo "That took $((SECONDS / 60)) minutes. See $out/tables.md, $out/tables-amazon.md and $out/plots."
