"""Does edit credit help a policy learn? See docs/credit.md for the method and the results."""

import argparse
import itertools
import json
import math
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
from learn import ARMS, Outcome, Run, train
from real import real_trials
from replica import Replica
from tables import table
from tasks import FAMILIES

MOST_TRIALS = 4000
HORIZONS, TUNED_AT = (8, 16, 30), 16
RATES, WEIGHTS = (0.05, 0.1, 0.2, 0.4, 0.8), (0.01, 0.03, 0.1, 0.3, 1.0)
TUNING_WORLDS, FIRST_TEST_WORLD = range(4), 100


def _on_replica(run: Run) -> Outcome:
    return train(run, Replica())


def _train_all(runs: Sequence[Run], jobs: int, done: dict[Run, Outcome]) -> None:
    wanted = [run for run in dict.fromkeys(runs) if run not in done]
    with ProcessPoolExecutor(jobs) as pool:
        done.update(zip(wanted, pool.map(_on_replica, wanted, chunksize=4), strict=True))


def _tuned(arm: str, rates: Sequence[float], jobs: int, done: dict[Run, Outcome]) -> Run:
    """Every arm gets as many settings. One without a lambda spends them on finer rates."""
    finer = np.geomspace(rates[0], rates[-1], len(rates) * len(WEIGHTS)).round(3).tolist()
    grid = itertools.product(rates, WEIGHTS) if ARMS[arm].has_lambda else zip(finer, itertools.repeat(0.0))
    tries = [
        [Run(arm, FAMILIES[0], TUNED_AT, world, rate, weight, MOST_TRIALS) for world in TUNING_WORLDS]
        for rate, weight in grid
    ]
    _train_all([run for runs in tries for run in runs], jobs, done)
    return min(tries, key=lambda runs: sum(math.log(done[run].trials) for run in runs))[0]


def experiment(seeds: int, rates: Sequence[float], jobs: int, out: Path | None) -> None:
    done: dict[Run, Outcome] = {}
    best = {arm: _tuned(arm, rates, jobs, done) for arm in ARMS}

    def tested(run: Run) -> list[Outcome]:
        runs = [replace(run, world=FIRST_TEST_WORLD + seed) for seed in range(seeds)]
        _train_all(runs, jobs, done)
        return [done[each] for each in runs]

    for arm, run in best.items():
        print(f"{arm}: rate {run.rate}" + f", lambda {run.weight}" * ARMS[arm].has_lambda)
    for family, turns in [(FAMILIES[0], each) for each in HORIZONS] + [
        (each, TUNED_AT) for each in FAMILIES[1:]
    ]:
        rows = {arm: tested(replace(run, family=family, turns=turns)) for arm, run in best.items()}
        print(f"\n{family}, {turns} turns\n\n{table(rows, rows['GRPO'])}", flush=True)
    for arm in ("localized, net", "broadcast, net"):
        rows = {f"lambda {weight}": tested(replace(best[arm], weight=weight)) for weight in WEIGHTS}
        print(f"\n{arm}, {TUNED_AT} turns\n\n{table(rows, tested(best['GRPO']))}", flush=True)
    if out:
        out.write_text(
            json.dumps(
                [
                    asdict(run) | asdict(outcome) | {"solved": outcome.solved[-1], "horizon": run.turns}
                    for run, outcome in done.items()
                ]
            )
        )


def agree(real: Outcome, replica: Outcome) -> bool:
    """One wrong command, reward, delta or token count would change the policy."""
    same_costs = replace(real, solved=()) == replace(replica, solved=())
    return same_costs and np.allclose(real.solved, replica.solved, rtol=1e-9, atol=0)


def check(runs: Sequence[Run], sandbox: str) -> bool:
    """Trains through real trials, and again on the replica."""
    is_same = True
    with real_trials(sandbox) as trials:
        for run in runs:
            real = train(run, trials)
            same = agree(real, _on_replica(run))
            is_same &= same
            print(
                f"{run.arm}; {run.family}, {run.turns} turns, world {run.world}: {real.solved[0]:.3f} to "
                f"{real.solved[-1]:.3f} solved in {real.trials} trials, {real.verifications} verifications. "
                f"The replica {'agrees' if same else 'DIFFERS'} at each step.",
                flush=True,
            )
    return is_same


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    whole = commands.add_parser("experiment", help="tune and test every arm, on the replica")
    whole.add_argument("--seeds", type=int, default=30)
    whole.add_argument("--rates", type=float, nargs="+", default=RATES, help="learning rates to tune over")
    whole.add_argument("--jobs", type=int, default=2)
    whole.add_argument("--json", type=Path, help="a file for the outcome of every run")
    real = commands.add_parser("check", help="train through real trials, and compare with the replica")
    real.add_argument("--arm", nargs="+", choices=ARMS, default=list(ARMS))
    real.add_argument("--family", nargs="+", choices=FAMILIES, default=FAMILIES[:1])
    real.add_argument("--turns", type=int, choices=range(8, 31), metavar="8..30", default=8)
    real.add_argument("--world", type=int, nargs="+", default=[FIRST_TEST_WORLD])
    real.add_argument("--rate", type=float, default=0.2)
    real.add_argument("--lambda", dest="weight", type=float, default=0.1)
    real.add_argument("--trials", type=int, default=MOST_TRIALS, help="the most for each run")
    real.add_argument("--sandbox", default="local")
    args = parser.parse_args()
    if args.command == "experiment":
        experiment(args.seeds, args.rates, args.jobs, args.json)
        return 0
    runs = [
        Run(arm, family, args.turns, world, args.rate, args.weight, args.trials)
        for arm, family, world in itertools.product(args.arm, args.family, args.world)
    ]
    return 0 if check(runs, args.sandbox) else 1


if __name__ == "__main__":
    sys.exit(main())
