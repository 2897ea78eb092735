#!/usr/bin/env bash
# Makes the paper's comparison at full size. Stop it when you like: the same command carries on.
#   bash reproduce.sh             the real data, into runs/reproduce
#   bash reproduce.sh --sample    a rehearsal on a few examples, into runs/reproduce-sample
#   bash reproduce.sh best lamol  only those rows of the README's table: adapters, best, small, medium, lamol or finetune
# Any further flags, such as --seed 1, go to every training command and into the folder's name. $OUT names another.
set -euo pipefail
cd "$(dirname "$0")"

command_for() {
  case $1 in
    adapters) echo train.py ;;
    best) echo train.py --recipe best ;;
    small) echo train.py --recipe small ;;
    medium) echo train.py --recipe best --model gpt2-medium --method train:untrained=0 ;;  # every block learns
    lamol) echo lamol.py ;;  # with the adapters' epochs and steps
    finetune) echo lamol.py --method finetune ;;  # the lower bound, with nothing against forgetting
    *) echo "error: No row is called '$1'. Name adapters, best, small, medium, lamol or finetune." >&2 && exit 2 ;;
  esac
}

named=
while [[ $# -gt 0 && $1 != -* ]]; do
  command_for "$1" > /dev/null  # a wrong name stops us before any training
  [[ "$named " == *" $1 "* ]] || named+=" $1"
  shift
done

# Other flags make another experiment, which must not find this one's finished runs.
name=$(printf %s "reproduce $*" | tr -cs '[:alnum:].' - | cut -c 1-200)
out=${OUT:-runs/${name%-}}
if [[ " $* " == *" --sample "* ]]; then
  set -- --limit 16 --epochs 1 "$@"
fi
[ -n "$named" ] || echo "Expect an estimated 6 to 10 hours on two CPU cores without bfloat16, or minutes with --sample."

# Tables 2 and 3: the paper's stream.
runs=()
for row in ${named:-adapters lamol finetune}; do
  python $(command_for "$row") --tasks sst srl woz --out "$out/$row" "$@"
  runs+=("$out/$row")
done
suffix=${named// /-}
python report.py "${runs[@]}" --plots "$out/plots$suffix" > "$out/tables$suffix.md"
echo "See $out/tables$suffix.md and $out/plots$suffix."

if [ -z "$named" ]; then
  # Amazon is the fourth task. It is learnt in a copy, so that the runs above keep their three tasks.
  for row in adapters lamol; do
    if [ ! -d "$out/$row-amazon" ]; then
      mkdir -p "$out/$row-copying"
      cp -Rp "$out/$row/." "$out/$row-copying"
      mv "$out/$row-copying" "$out/$row-amazon"  # only now, so that a stop leaves no half of a run
    fi
    python $(command_for "$row") --tasks amazon --epochs 1 --out "$out/$row-amazon" "$@"
  done
  python report.py "$out/adapters-amazon" "$out/lamol-amazon" > "$out/tables-amazon.md"
  echo "See $out/tables-amazon.md."
fi
echo "That took $((SECONDS / 60)) minutes."
