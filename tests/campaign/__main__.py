"""The crash campaign: runs and sweeps go through random faults, and must end as if there had been none.

A seed fixes the configurations and the faults. Where the processes stand when a fault lands also depends on
how they were scheduled. Linux only. A full disk needs the right to mount; without it, file sizes are limited.
"""

import argparse
import itertools
import sys
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait

import tests.conftest  # noqa: F401  (sets the environment before torch loads)
from tests.campaign.cases import draw_case
from tests.campaign.play import play, warm_up
from tests.processes import FORK


def reports(cases, faults, jobs):
    """Play cases until that many faults have landed, or ten cases have gone wrong."""
    warm_up()
    landed, problems, running = 0, 0, set()
    with ProcessPoolExecutor(jobs, FORK) as pool:
        while True:
            room = jobs - len(running) if landed < faults and problems < 10 else 0
            running |= {pool.submit(play, case) for case in itertools.islice(cases, room)}
            if not running:
                return
            done, running = wait(running, return_when=FIRST_COMPLETED)
            for report in (future.result() for future in done):
                landed, problems = landed + len(report.hits), problems + bool(report.problem)
                yield report


def main():
    parser = argparse.ArgumentParser("python -m tests.campaign", description=__doc__)
    parser.add_argument("--faults", type=int, default=300, help="go on until this many have landed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--case", type=int, nargs="+", help="play only the cases with these numbers")
    parser.add_argument("--jobs", type=int, default=1, help="cases at once")
    args = parser.parse_args()
    cases = (draw_case(args.seed, number) for number in args.case or itertools.count())
    tallies, played, failed = {"fault": Counter(), "moment": Counter(), "layout": Counter()}, Counter(), []
    for report in reports(cases, args.faults, args.jobs):
        case = report.case
        print(f"{'FAILED' if report.problem else 'ok'} {case}: {len(report.hits)} faults", flush=True)
        if report.problem or args.case:
            print(*report.story, report.problem or "", sep="\n", flush=True)
        failed += [case.name.partition(":")[2]] * bool(report.problem)
        played["sweeps" if case.swept else "runs"] += 1
        for kind, moment in report.hits:
            for tally, key in zip(tallies.values(), (kind, moment, case.layout)):
                tally[key] += 1
    for title, tally in tallies.items():
        print(f"\nBy {title}", *(f"{count:6}  {key}" for key, count in sorted(tally.items())), sep="\n")
    total = tallies["fault"].total()
    print(f"\n{total} faults in {played['runs']} runs and {played['sweeps']} sweeps; {len(failed)} went wrong.")
    if failed:
        print(f"To play them again: python -m tests.campaign --seed {args.seed} --case {' '.join(failed)}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
