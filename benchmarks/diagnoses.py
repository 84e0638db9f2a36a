"""Count the oracle's false diagnoses over seeded wrong answers.

    python -m benchmarks.diagnoses --answers 1000

Each answer comes from a known mistake, made by a solver that shares no code with the package. A diagnosis is
false if it names a cause other than that mistake. The exit status is 1 if over 1% are false.
"""

import argparse
import time
from collections import Counter

from tabulate import tabulate

from tests.helpers.mistakes import INJECTORS, OUTCOMES, run_trial


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--answers", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="also print the unexplained answers")
    args = parser.parse_args(argv)
    counts: Counter[tuple[str, str]] = Counter()
    start_time = time.process_time()
    for seed in range(args.first_seed, args.first_seed + args.answers):
        category, outcome, details = run_trial(seed)
        counts.update([(category, outcome), ("all", outcome)])
        if outcome in ("FALSE", "PASSED") or (args.verbose and outcome == "unexplained"):
            print(f"seed {seed} {category}: {outcome}. {details}", flush=True)
    rows = [
        [category, *(counts[category, outcome] for outcome in OUTCOMES)] for category in (*INJECTORS, "all")
    ]
    print(f"\n{tabulate(rows, ['mistake', *OUTCOMES], tablefmt='github')}\n")
    print("\n".join(f"{outcome}: {meaning}" for outcome, meaning in OUTCOMES.items()))
    print(f"\n{(time.process_time() - start_time) / args.answers:.2f} s of CPU per answer")
    return int(counts["all", "FALSE"] > args.answers / 100 or counts["all", "PASSED"] > 0)


if __name__ == "__main__":
    raise SystemExit(main())
